/* Precautions against drivers' faults. To make a kernel's SPIR-V notice a loop that was cut short, a new entry point
   calls the old one, and then tests. */

#include <string.h>

#include "vulkan_device.h"

/* The specification's numbers. */
/* clang-format off */
enum {
    OpExtInst = 12,
    OpEntryPoint = 15, OpExecutionMode = 16, OpTypeBool = 20, OpTypeInt = 21, OpTypeStruct = 30, OpTypePointer = 32,
    OpConstant = 43, OpFunction = 54, OpFunctionEnd = 56, OpFunctionCall = 57, OpVariable = 59, OpLoad = 61,
    OpStore = 62, OpAccessChain = 65, OpDecorate = 71, OpMemberDecorate = 72, OpIAdd = 128, OpINotEqual = 171,
    OpULessThan = 176, OpPhi = 245, OpLoopMerge = 246, OpSelectionMerge = 247, OpLabel = 248, OpBranch = 249,
    OpBranchConditional = 250, OpReturn = 253
};
/* clang-format on */
enum { Block = 2, Binding = 33, DescriptorSet = 34, Offset = 35, StorageBuffer = 12, SMax = 42 };
enum { HEADER_WORDS = 5, BOUND = 3, ADDED_WORDS = 256 };

#define OP(opcode, ...) (uint32_t)(sizeof(uint32_t[]){0, __VA_ARGS__} / 4) << 16 | (opcode), __VA_ARGS__

/* The ids that the test needs, and the words at which the decorations and the functions start. */
typedef struct {
    uint32_t main, void_type, signature, uint, boolean;
    size_t decorations, functions;
    bool has_loop;
} Module;

/* It also gives the entry point the id `entry`. */
static Module survey(uint32_t *words, size_t count, uint32_t entry) {
    Module module = {0};
    for (size_t at = HEADER_WORDS, length; at < count && (length = words[at] >> 16) && length <= count - at;
         at += length) {
        uint32_t opcode = words[at] & 0xFFFF, *operands = words + at + 1;
        module.has_loop |= opcode == OpLoopMerge;
        if (opcode == OpEntryPoint && length > 2) {
            module.main = operands[1];
            operands[1] = entry;
        }
        if (opcode == OpExecutionMode && length > 1) operands[0] = entry;
        if (opcode == OpTypeBool && length == 2) module.boolean = operands[0];
        if (opcode == OpTypeInt && length == 4 && operands[1] == 32 && !operands[2]) module.uint = operands[0];
        if (opcode == OpDecorate && !module.decorations) module.decorations = at;
        if (opcode == OpFunction && !module.functions) module.functions = at;
        if (opcode == OpFunction && length == 5 && operands[1] == module.main) {
            module.void_type = operands[0];
            module.signature = operands[3];
        }
    }
    return module;
}

bool cubepy_has_signed_max(const char *code, size_t size) {
    const uint8_t *bytes = (const uint8_t *)code;
    for (size_t at = 4 * HEADER_WORDS, words; at + 20 <= size && (words = word_at(bytes + at) >> 16); at += 4 * words)
        if ((word_at(bytes + at) & 0xFFFF) == OpExtInst && word_at(bytes + at + 16) == SMax) return true;
    return false;
}

static void insert(uint32_t *words, size_t *count, size_t at, const uint32_t *added, size_t bytes) {
    memmove(words + at + bytes / 4, words + at, 4 * (*count - at));
    memcpy(words + at, added, bytes);
    *count += bytes / 4;
}

bool cubepy_watch_spirv(Bundle *bundle, const char *code, Watch watch, Code *result, cubepy_error *error) {
    size_t count = result->size / 4;
    uint32_t *words = cubepy_allocate(bundle, count + ADDED_WORDS, sizeof *words, error);
    if (!words) return false;
    memcpy(words, code, 4 * count);
    uint32_t id = words[BOUND], entry = id++;
    const Module old = survey(words, count, entry);
    if (!old.has_loop) return true;
    if (!old.signature || !old.uint || !old.boolean || !old.decorations || old.functions < old.decorations)
        return false;

    /* Variables may share a binding, so the test has its own. */
    uint32_t block = id++, block_pointer = id++, pointer = id++, buffer = id++;
    uint32_t zero = id++, one = id++, two = id++, token = id++;
    uint32_t start = id++, head = id++, body = id++, after = id++, report = id++, end = id++;
    uint32_t call = id++, source = id++, unknown = id++, wanted = id++;
    uint32_t turns = id++, goes_on = id++, more = id++, was_cut = id++, target = id++;
    words[BOUND] = id;
    const uint32_t decorations[] = {
        OP(OpDecorate, block, Block),
        OP(OpMemberDecorate, block, 0, Offset, 4 * (CUT_LOOPS_WORD - 1)),
        OP(OpMemberDecorate, block, 1, Offset, 4 * CUT_LOOPS_WORD),
        OP(OpDecorate, buffer, DescriptorSet, 0),
        OP(OpDecorate, buffer, Binding, watch.binding),
    };
    const uint32_t declarations[] = {
        OP(OpTypeStruct, block, old.uint, old.uint),
        OP(OpTypePointer, block_pointer, StorageBuffer, block),
        OP(OpTypePointer, pointer, StorageBuffer, old.uint),
        OP(OpVariable, block_pointer, buffer, StorageBuffer),
        OP(OpConstant, old.uint, zero, 0),
        OP(OpConstant, old.uint, one, 1),
        OP(OpConstant, old.uint, two, 2),
        OP(OpConstant, old.uint, token, watch.token),
    };
    const uint32_t function[] = {
        OP(OpFunction, old.void_type, entry, 0, old.signature),
        OP(OpLabel, start),
        OP(OpFunctionCall, old.void_type, call, old.main),
        OP(OpAccessChain, pointer, source, buffer, zero),
        OP(OpLoad, old.uint, unknown, source),
        OP(OpIAdd, old.uint, wanted, unknown, two),
        OP(OpBranch, head),
        OP(OpLabel, head),
        OP(OpPhi, old.uint, turns, zero, start, more, body),
        OP(OpULessThan, old.boolean, goes_on, turns, wanted),
        OP(OpLoopMerge, after, body, 0),
        OP(OpBranchConditional, goes_on, body, after),
        OP(OpLabel, body),
        OP(OpIAdd, old.uint, more, turns, one),
        OP(OpBranch, head),
        OP(OpLabel, after),
        OP(OpINotEqual, old.boolean, was_cut, turns, wanted),
        OP(OpSelectionMerge, end, 0),
        OP(OpBranchConditional, was_cut, report, end),
        OP(OpLabel, report),
        OP(OpAccessChain, pointer, target, buffer, one),
        OP(OpStore, target, token),
        OP(OpBranch, end),
        OP(OpLabel, end),
        1 << 16 | OpReturn,
        1 << 16 | OpFunctionEnd,
    };
    insert(words, &count, count, function, sizeof function);
    insert(words, &count, old.functions, declarations, sizeof declarations);
    insert(words, &count, old.decorations, decorations, sizeof decorations);
    result->watched = (const char *)words;
    result->size = (uint32_t)(4 * count);
    return true;
}
