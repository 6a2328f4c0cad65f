/* Reads a bundle, and refuses one that breaks any rule of the format. Drivers can then trust every number in it. */

#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { HEADER_BYTES = 32, CHECKED_FROM = 16, MAX_RANK = 32, MAX_CUBES_PER_AXIS = 65535, MAX_CODE_BYTES = 1 << 26 };
#define MAX_BUFFER_BYTES 0x80000000u

/* Once it has failed, every read gives zero, and so every loop ends. */
typedef struct {
    Bundle *bundle;
    const uint8_t *file, *at; /* the latter is in the bundle's own copy of the index */
    size_t file_bytes, left;
    cubepy_error *error;
} Reader;

void *cubepy_allocate(Bundle *bundle, size_t count, size_t size, cubepy_error *error) {
    Arena *block = count <= (SIZE_MAX - sizeof *block) / size ? calloc(1, sizeof *block + count * size) : NULL;
    if (!block) {
        cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
        return NULL;
    }
    block->next = bundle->arena;
    bundle->arena = block;
    return block + 1;
}

void cubepy_free_bundle(Bundle *bundle) {
    for (Arena *block; (block = bundle->arena); free(block)) bundle->arena = block->next;
}

static bool is_sound(const Reader *reader) { return reader->error->status == CUBEPY_OK; }

static bool require(Reader *reader, bool condition, const char *problem) {
    if (!condition) cubepy_fail(reader->error, CUBEPY_BAD_BUNDLE, "the bundle is malformed: %s", problem);
    return is_sound(reader);
}

static const uint8_t *take(Reader *reader, uint64_t size) {
    if (!require(reader, size <= reader->left, "its index ends early")) return NULL;
    reader->at += size;
    reader->left -= (size_t)size;
    return reader->at - size;
}

static uint32_t word(Reader *reader) {
    const uint8_t *at = take(reader, 4);
    return at ? word_at(at) : 0;
}

static uint32_t within(Reader *reader, uint32_t lowest, int64_t highest, const char *what) {
    uint32_t value = word(reader);
    if (value >= lowest && value <= highest) return value;
    cubepy_fail(reader->error, CUBEPY_BAD_BUNDLE, "the bundle is malformed: %s is out of range", what);
    return 0;
}

/* Room for a list's items. Each takes a word or more of the index, which bounds their number. */
static void *list(Reader *reader, uint32_t *count, size_t item_bytes) {
    *count = word(reader);
    bool fits = require(reader, *count <= reader->left / 4, "its index ends early");
    void *items = fits ? cubepy_allocate(reader->bundle, *count, item_bytes, reader->error) : NULL;
    if (!items) *count = 0;
    return items;
}

static const char *text(Reader *reader) {
    uint32_t length = word(reader);
    const uint8_t *at = take(reader, ((uint64_t)length + 4) / 4 * 4);
    bool ends = at && require(reader, memchr(at, 0, (size_t)length + 1) == at + length, "a text is not terminated");
    return ends ? (const char *)at : "";
}

static uint64_t long_at(const uint8_t *at) { return word_at(at) | (uint64_t)word_at(at + 4) << 32; }

static Blob blob(Reader *reader, uint32_t alignment) {
    const uint8_t *at = take(reader, 12);
    uint64_t start = at ? long_at(at) : 0;
    uint32_t size = at ? word_at(at + 8) : 0;
    bool is_inside = start % alignment == 0 && start <= reader->file_bytes && size <= reader->file_bytes - start;
    return require(reader, is_inside, "data lies outside the file") ? (Blob){reader->file + start, size} : (Blob){0};
}

static void read_buffer(Reader *reader, Buffer *buffer) {
    buffer->size = within(reader, 1, MAX_BUFFER_BYTES, "a buffer's size");
    buffer->start = blob(reader, ALIGNMENT);
    require(reader, buffer->size % ALIGNMENT == 0 && buffer->start.size % 4 == 0 && buffer->start.size <= buffer->size,
            "a buffer's size is wrong");
}

static void read_kernel(Reader *reader, Kernel *kernel) {
    kernel->name = text(reader);
    kernel->features = word(reader);
    if (kernel->features > (FEATURE_F16 | FEATURE_PLANES))
        cubepy_fail(reader->error, CUBEPY_NEWER_BUNDLE,
                    "kernel `%s` needs a feature that is newer than this player. Upgrade the player.", kernel->name);
    kernel->units = word(reader);
    kernel->shared_bytes = word(reader);
    kernel->scalar_bytes = within(reader, 0, MAX_SCALAR_BYTES, "the size of a kernel's scalars");
    kernel->binding_count = within(reader, 1, MAX_BINDINGS, "the number of a kernel's bindings");
    require(reader, kernel->units && kernel->scalar_bytes % 4 == 0, "a kernel's layout is wrong");
    for (uint32_t k = 0; k < kernel->binding_count; k++)
        kernel->written |= within(reader, 0, 1, "a binding's access") << k;

    kernel->faults = list(reader, &kernel->fault_count, sizeof *kernel->faults);
    for (uint32_t k = 0; k < kernel->fault_count; k++) {
        within(reader, 0, 1, "a fault's kind");
        kernel->faults[k] = text(reader);
    }
    for (uint32_t left = word(reader); left && is_sound(reader); left--) {
        uint32_t language = word(reader);
        Code code = {0};
        code.entry_point = text(reader);
        code.size = within(reader, 1, MAX_CODE_BYTES, "a code's size");
        code.deflated = blob(reader, 1);
        if (language < LANGUAGES) kernel->codes[language] = code;
    }
}

static uint32_t buffer_number(Reader *reader) {
    return within(reader, 0, (int64_t)reader->bundle->buffer_count - 1, "a buffer's number");
}

static bool is_scratch(const Reader *reader, uint32_t buffer) { return !reader->bundle->buffers[buffer].start.size; }

static void read_port(Reader *reader, Port *port) {
    static const uint8_t element_bytes[] = {1, 1, 1, 4, 4, 2, 2, 4};
    cubepy_tensor *tensor = &port->tensor;
    tensor->name = text(reader);
    tensor->dtype = (cubepy_dtype)within(reader, 0, CUBEPY_F32, "a dtype");
    port->buffer = buffer_number(reader);
    uint32_t *shape = list(reader, &tensor->rank, sizeof *shape);
    if (!require(reader, tensor->rank <= MAX_RANK, "a rank is out of range")) return;
    uint64_t size = element_bytes[tensor->dtype];
    for (uint32_t k = 0; k < tensor->rank; k++) {
        size *= shape[k] = word(reader);
        if (size > MAX_BUFFER_BYTES) size = (uint64_t)MAX_BUFFER_BYTES + 1; /* a later size of 0 can still save it */
    }
    require(reader, size <= reader->bundle->buffers[port->buffer].size, "a tensor is larger than its buffer");
    tensor->shape = shape;
    tensor->size = (size_t)size;
}

/* They are staged one after another from `start`, and `staging_bytes` grows to hold them. */
static void read_ports(Reader *reader, Ports *ports, const Ports *first, uint64_t start, size_t *staging_bytes) {
    ports->ports = list(reader, &ports->count, sizeof *ports->ports);
    require(reader, ports->count == first->count, "its plans' inputs or outputs differ");
    for (uint32_t k = 0; k < ports->count && is_sound(reader); k++) {
        Port *port = &ports->ports[k];
        const cubepy_tensor *own = &port->tensor, *other = &first->ports[k].tensor;
        read_port(reader, port);
        require(reader, own->dtype == other->dtype && !strcmp(own->name, other->name),
                "its plans' inputs or outputs differ");
        port->staged = (size_t)start;
        start += in_whole_words(own->size);
    }
    if (start > MAX_BUFFER_BYTES)
        cubepy_fail(reader->error, CUBEPY_OUT_OF_MEMORY, "the bundle's inputs or outputs take more than 2 GiB");
    if (start > *staging_bytes) *staging_bytes = (size_t)start;
}

static void read_step(Reader *reader, Step *step) {
    step->kernel = within(reader, 0, (int64_t)reader->bundle->kernel_count - 1, "a kernel's number");
    step->columns = within(reader, 1, MAX_CUBES_PER_AXIS, "a step's grid");
    step->rows = within(reader, 1, MAX_CUBES_PER_AXIS, "a step's grid");
    if (!is_sound(reader)) return;
    const Kernel *kernel = &reader->bundle->kernels[step->kernel];
    step->buffers = cubepy_allocate(reader->bundle, kernel->binding_count + 1, sizeof *step->buffers, reader->error);
    if (!step->buffers) return;
    step->buffers[kernel->binding_count] = FAULT_BUFFER;
    for (uint32_t k = 0; k < kernel->binding_count; k++) step->buffers[k] = buffer_number(reader);
    for (uint32_t k = 0; k < kernel->binding_count; k++) {
        uint32_t uses = 0;
        for (uint32_t other = 0; other < kernel->binding_count; other++)
            uses += step->buffers[other] == step->buffers[k];
        require(reader, !(kernel->written >> k & 1) || (uses == 1 && is_scratch(reader, step->buffers[k])),
                "a step writes a weight, or a buffer that it binds twice");
    }
    step->scalars = take(reader, kernel->scalar_bytes);
}

static void read_plan(Reader *reader, Plan *plan) {
    Bundle *bundle = reader->bundle;
    plan->batch_size = word(reader);
    read_ports(reader, &plan->inputs, &bundle->plans->inputs, 0, &bundle->upload_bytes);
    for (uint32_t k = 0; k < plan->inputs.count; k++) {
        uint32_t buffer = plan->inputs.ports[k].buffer;
        require(reader, buffer != FAULT_BUFFER && is_scratch(reader, buffer), "an input's buffer is taken");
    }
    read_ports(reader, &plan->outputs, &bundle->plans->outputs, FAULT_BYTES, &bundle->download_bytes);
    plan->steps = list(reader, &plan->step_count, sizeof *plan->steps);
    for (uint32_t k = 0; k < plan->step_count; k++) read_step(reader, &plan->steps[k]);
    bundle->step_count += plan->step_count;
}

/* From the note that the format defines. Where that is silent, a kernel with shared memory counts as a product. */
static void estimate_work(Bundle *bundle) {
    const char *at = "";
    for (uint32_t k = 0; k < bundle->note_count; k++)
        if (!strcmp(bundle->notes[k].key, "cubepy.work")) at = bundle->notes[k].text;
    for (const Plan *plan = bundle->plans; plan < bundle->plans + bundle->plan_count; plan++)
        for (Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
            const Kernel *kernel = &bundle->kernels[step->kernel];
            double units = (double)step->columns * step->rows * kernel->units;
            char *end;
            uint64_t stated = strtoull(at, &end, 10);
            step->work = stated ? (double)stated : units * (kernel->shared_bytes ? 1 << 16 : 1 << 9);
            at = end;
        }
}

static bool read_index(Reader *reader) {
    Bundle *bundle = reader->bundle;
    bundle->notes = list(reader, &bundle->note_count, sizeof *bundle->notes);
    for (uint32_t k = 0; k < bundle->note_count; k++) {
        bundle->notes[k].key = text(reader);
        bundle->notes[k].text = text(reader);
    }
    bundle->buffers = list(reader, &bundle->buffer_count, sizeof *bundle->buffers);
    for (uint32_t k = 0; k < bundle->buffer_count; k++) read_buffer(reader, &bundle->buffers[k]);
    require(reader, bundle->buffer_count && is_scratch(reader, FAULT_BUFFER), "it has no buffer for faults");
    bundle->kernels = list(reader, &bundle->kernel_count, sizeof *bundle->kernels);
    for (uint32_t k = 0; k < bundle->kernel_count; k++) read_kernel(reader, &bundle->kernels[k]);
    bundle->plans = list(reader, &bundle->plan_count, sizeof *bundle->plans);
    for (uint32_t k = 0; k < bundle->plan_count; k++) read_plan(reader, &bundle->plans[k]);
    return require(reader, bundle->plan_count, "it has no plan") &&
           require(reader, !reader->left, "its index is too long");
}

static bool check_header(const uint8_t *file, size_t size, cubepy_error *error) {
    static const uint8_t magic[] = {0x89, 'C', 'U', 'B', 'E', '\r', '\n', 0x1A};
    if (memcmp(file, magic, size < sizeof magic ? size : sizeof magic))
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "this is not a cubepy bundle. Make one with `cubepy export`.");
    if (size < HEADER_BYTES)
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE,
                           "the bundle is truncated: it has %zu bytes, which is less than a header", size);
    unsigned long long format = word_at(file + 8), stated = long_at(file + 16);
    if (format > CUBEPY_FORMAT)
        return cubepy_fail(error, CUBEPY_NEWER_BUNDLE,
                           "the bundle has format %llu, which is newer than %d. Upgrade the player.", format,
                           CUBEPY_FORMAT);
    if (size < stated)
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle is truncated: it has %zu of its %llu bytes", size,
                           stated);
    if (size > stated)
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle was altered: it has %zu bytes, and should have %llu",
                           size, stated);
    if (cubepy_crc32(file + CHECKED_FROM, size - CHECKED_FROM) != word_at(file + 12))
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle was altered or damaged: its checksum does not match");
    return true;
}

bool cubepy_read_bundle(Bundle *bundle, const uint8_t *file, size_t size, cubepy_error *error) {
    Reader reader = {bundle, file, NULL, size, 0, error};
    if (!check_header(file, size, error)) return false;
    uint64_t index_end = long_at(file + 24);
    if (!require(&reader, word_at(file + 8) && index_end >= HEADER_BYTES && index_end <= size, "its header is wrong"))
        return false;
    reader.left = (size_t)index_end - HEADER_BYTES;
    uint8_t *index = cubepy_allocate(bundle, reader.left, 1, error);
    if (!index) return false;
    reader.at = memcpy(index, file + HEADER_BYTES, reader.left);
    if (!read_index(&reader)) return false;
    estimate_work(bundle);
    return true;
}

char *cubepy_code(const Kernel *kernel, Language language, cubepy_error *error) {
    const Code *code = &kernel->codes[language];
    char *inflated = code->entry_point ? calloc((size_t)code->size + 1, 1) : NULL;
    if (!code->entry_point)
        cubepy_fail(error, CUBEPY_UNSUPPORTED, "the bundle has no code of kernel `%s` for this driver", kernel->name);
    else if (!inflated)
        cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
    else if (code->watched)
        return memcpy(inflated, code->watched, code->size);
    else if (!cubepy_inflate(code->deflated, (uint8_t *)inflated, code->size))
        cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle is malformed: a kernel's code does not inflate");
    else
        return inflated;
    free(inflated);
    return NULL;
}
