# Uses the player as an app would.
cmake_minimum_required(VERSION 3.18)
project(play LANGUAGES C)

add_subdirectory(../../../cubepy/deploy/players/c cubepy)
target_compile_options(cubepy PRIVATE -Wall -Wextra -Wconversion -pedantic -Werror)

if(FUZZ)
    add_executable(play fuzz.c)
    target_link_options(play PRIVATE -fsanitize=fuzzer)
else()
    add_executable(play play.c)
    target_compile_definitions(play PRIVATE $<$<BOOL:${CUBEPY_WEBGPU}>:HAS_WEBGPU>)
    target_link_options(play PRIVATE -Wl,--wrap=calloc)
endif()
target_link_libraries(play PRIVATE cubepy)
