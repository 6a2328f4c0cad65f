/* A file as a source. It is read in pieces, since mapped pages would count against the app. */

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <windows.h>
#else
#undef _FILE_OFFSET_BITS
#define _FILE_OFFSET_BITS 64
#undef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

#include "internal.h"

#ifdef _WIN32
typedef HANDLE File;

static void close_file(File file) { CloseHandle(file); }

static bool open_file(const char *path, File *file, uint64_t *size, cubepy_error *error) {
    int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    if (!length) return cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "the path is not UTF-8");
    wchar_t *wide = calloc((size_t)length, sizeof *wide);
    if (!wide) return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    *file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    LARGE_INTEGER bytes;
    if (*file != INVALID_HANDLE_VALUE && GetFileSizeEx(*file, &bytes))
        *size = (uint64_t)bytes.QuadPart;
    else
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "cannot read %s: Windows error %lu", path, GetLastError());
    free(wide);
    if (error->status && *file != INVALID_HANDLE_VALUE) close_file(*file);
    return !error->status;
}

static int read_file(void *file, uint64_t offset, void *data, size_t size) {
    OVERLAPPED place = {0};
    place.Offset = (DWORD)offset;
    place.OffsetHigh = (DWORD)(offset >> 32);
    DWORD done;
    return !ReadFile(*(File *)file, data, (DWORD)size, &done, &place) || done != size;
}
#else
typedef int File;

static void close_file(File file) { close(file); }

static bool open_file(const char *path, File *file, uint64_t *size, cubepy_error *error) {
    struct stat facts;
    if ((*file = open(path, O_RDONLY | O_CLOEXEC)) < 0 || fstat(*file, &facts))
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "cannot read %s: %s", path, strerror(errno));
    else if (!S_ISREG(facts.st_mode))
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "cannot read %s: it is not a regular file", path);
    else
        *size = (uint64_t)facts.st_size;
    if (error->status && *file >= 0) close_file(*file);
    return !error->status;
}

static int read_file(void *file, uint64_t offset, void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(*(File *)file, (char *)data + done, size - done, (off_t)(offset + done));
        if (count > 0)
            done += (size_t)count;
        else if (!count || errno != EINTR)
            return 1;
    }
    return 0;
}
#endif

cubepy_model *cubepy_load_file(const char *path, const cubepy_driver *driver, const void *cache, size_t cache_size,
                               cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    File file;
    cubepy_source source = {0, read_file, &file};
    if (!cubepy_is_given(path, "the path", error) || !open_file(path, &file, &source.size, error)) return NULL;
    cubepy_model *model = cubepy_load_source(&source, driver, cache, cache_size, error);
    close_file(file);
    return model;
}
