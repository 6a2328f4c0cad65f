"""Holds `declarations.h` to the Khronos headers: each claim becomes a static assertion for a C compiler."""

import hashlib
import re
import shutil
import subprocess

import cffi
import pycparser
import pytest
from pycparser import c_ast

from cubepy.backends.vulkan import api, compiled
from tests import rigs

FOLDER = rigs.ROOT / "cubepy/backends/vulkan"
DECLARATIONS = (FOLDER / "declarations.h").read_text("utf-8")
STANDARD_TYPES = "typedef int uint8_t, int32_t, uint32_t, uint64_t, uintptr_t, size_t;"
PRELUDE = """
#include <stddef.h>
#include <stdint.h>
#define const
#include <vulkan/vulkan_core.h>
#define SAME(a, b) __builtin_types_compatible_p(a, b)
#define IS_POINTER(type) (__builtin_classify_type(*(type *)0) == __builtin_classify_type((void *)0))
"""


def spelled(node):
    if isinstance(node, c_ast.PtrDecl):
        return spelled(node.type) + "*"
    if isinstance(node, c_ast.ArrayDecl):
        return f"{spelled(node.type)}[{node.dim.value}]"
    return " ".join(node.names) if isinstance(node, c_ast.IdentifierType) else spelled(node.type)


def stands_for(ours, theirs):
    """`void *` is any pointer, `char *` may be raw bytes, and `int` is an enum."""
    if ours == "void*":
        return f"IS_POINTER({theirs})"
    if ours == "char*":
        return f"SAME(char*, {theirs}) || SAME(void*, {theirs})"
    if ours == "int":
        return f"SAME(int, {theirs}) || SAME(unsigned, {theirs})"
    return f"SAME({ours}, {theirs})"


def structure_claims(ffi, name, structure):
    yield f"size of {name}", f"sizeof({name}) == {ffi.sizeof(name)}"
    yield f"alignment of {name}", f"_Alignof({name}) == {ffi.alignof(name)}"
    for field in structure.decls:
        if not field.name.startswith("unused"):
            where = f"{name}.{field.name}"
            yield f"offset of {where}", f"offsetof({name}, {field.name}) == {ffi.offsetof(name, field.name)}"
            yield f"type of {where}", stands_for(spelled(field.type), f"__typeof__((({name} *)0)->{field.name})")


def function_claims(name, function, header):
    result, parameters = re.search(rf"typedef (.+) \(VKAPI_PTR \*PFN_{name}\)\((.*)\);", header).groups()
    theirs = [result, *(re.sub(r"\w+$", "", parameter) for parameter in parameters.split(","))]
    ours = [spelled(node) for node in (function.type, *function.args.params)]
    yield f"parameter count of {name}", f"{len(ours)} == {len(theirs)}"
    for position, pair in enumerate(zip(ours, theirs, strict=False)):
        yield f"parameter {position} of {name}" if position else f"result of {name}", stands_for(*pair)


def claims(declarations, header):
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    for name, value in ffi.typeof("enum VkConstant").relements.items():
        yield f"value of {name}", f"{name} == {value}"
    source = re.sub(r"/\*.*?\*/", "", declarations, flags=re.DOTALL)
    for node in pycparser.CParser().parse(STANDARD_TYPES + source).ext:
        if not (node.name or "").startswith(("Vk", "vk", "PFN_vk")):
            continue
        if not node.name.startswith("Vk"):
            function = node.type if isinstance(node.type, c_ast.FuncDecl) else node.type.type
            yield from function_claims(node.name.removeprefix("PFN_"), function, header)
        elif isinstance(node.type.type, c_ast.Struct):
            yield from structure_claims(ffi, node.name, node.type.type)
        else:
            yield f"size of {node.name}", f"sizeof({node.name}) == {ffi.sizeof(node.name)}"


def objections(declarations):
    include = rigs.khronos_headers("vulkan/vulkan_core.h")
    header = (include / "vulkan/vulkan_core.h").read_text("utf-8")
    if "VkCooperativeMatrixPropertiesKHR" not in header:
        rigs.lacking("our Vulkan declarations against recent headers", rigs.GET_TOOLS)
    if shutil.which("cc") is None:
        rigs.lacking("our Vulkan declarations, for want of a C compiler", "install gcc or clang")
    lines = [f'_Static_assert({condition}, "{what}");' for what, condition in claims(declarations, header)]
    command = ["cc", "-fsyntax-only", "-w", "-I", include, "-x", "c", "-"]
    result = subprocess.run(command, input=PRELUDE + "\n".join(lines), capture_output=True, text=True)
    return result.stderr if result.returncode else None


def test_every_declaration_matches_the_headers():
    assert objections(DECLARATIONS) is None


PLANTED = {
    "value of VK_TIMEOUT": ("VK_TIMEOUT = 2", "VK_TIMEOUT = 3"),
    "size of VkResult": ("typedef int32_t VkResult", "typedef uint64_t VkResult"),
    "size of VkPhysicalDeviceLimits": ("unused7[19]", "unused7[17]"),
    "offset of VkBufferCopy.dstOffset": ("srcOffset, dstOffset, size", "dstOffset, srcOffset, size"),
    "type of VkDeviceQueueCreateInfo.pQueuePriorities": ("float *pQueue", "double *pQueue"),
    "parameter count of vkCmdDispatch": ("Dispatch)(VkCommandBuffer, uint32_t,", "Dispatch)(VkCommandBuffer,"),
    "parameter 2 of vkFreeMemory": ("FreeMemory)(VkDevice, VkDeviceMemory", "FreeMemory)(VkDevice, VkBuffer"),
    "parameter 5 of vkWaitForFences": ("VkFence *, uint32_t, uint64_t)", "VkFence *, uint32_t, uint32_t)"),
    "result of vkQueueSubmit": ("VkResult (*PFN_vkQueueSubmit)", "void (*PFN_vkQueueSubmit)"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_named(fault):
    assert fault in objections(DECLARATIONS.replace(*PLANTED[fault]))


def test_each_structure_gets_its_own_type_tag():
    tags = api.ffi.typeof("enum VkConstant").relements
    tags = {name.removeprefix("VK_STRUCTURE_TYPE_").replace("_", ""): value for name, value in tags.items()}
    tagged = re.findall(r"int sType;[^}]*} Vk(\w+);", DECLARATIONS)
    assert len(tagged) == DECLARATIONS.count("int sType;")
    assert {name: api.struct(name).sType for name in tagged} == {name: tags[name.upper()] for name in tagged}


def test_the_compiled_tables_are_those_of_the_declarations():
    assert compiled.SOURCE_DIGEST == hashlib.sha256(DECLARATIONS.encode()).hexdigest(), "run compile_declarations.py"


def test_every_constant_in_use_is_declared():
    """They are looked up on first use, which for some is only when a driver fails."""
    used = {name for path in FOLDER.glob("*.py") for name in re.findall(r"\bVK\.([A-Z0-9_]+)", path.read_text("utf-8"))}
    assert "ERROR_DEVICE_LOST" in used
    assert {f"VK_{name}" for name in used} <= set(api.ffi.typeof("enum VkConstant").relements)
