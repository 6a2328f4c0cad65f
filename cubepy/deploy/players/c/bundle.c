/* Reads a bundle, and refuses one that breaks any rule of the format. Every number in it can then be trusted, but for
   the values of expressions, which each run checks. Format 1 becomes one entry whose expressions are constants. */

#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { HEADER_BYTES = 32, CHECKED_FROM = 16, MAX_CODE_BYTES = 1 << 26 };
#define MAX_BUFFER_BYTES 0x80000000u

/* Once it has failed, every read gives zero, and so every loop ends. */
typedef struct {
    Bundle *bundle;
    cubepy_error *error;
    uint32_t format;
    const uint8_t *at; /* in the bundle's own copy of the index */
    size_t left;
    uint64_t data_start, data_end; /* of the buffers so far */
    Plan **next_plan;
    Expression *constants; /* in format 1, room for those still to come */
    const char *work;      /* and the rest of the note that gives each step's */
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
    if (!condition) cubepy_malformed(reader->error, problem);
    return is_sound(reader);
}

static void *allocate(Reader *reader, size_t count, size_t size) {
    return is_sound(reader) ? cubepy_allocate(reader->bundle, count, size, reader->error) : NULL;
}

static bool ask(const Source *source, uint64_t offset, uint8_t *data, size_t size, cubepy_error *error) {
    return !size || !source->app.read(source->app.context, offset, data, size) ||
           cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "cannot read the bundle from byte %llu on",
                       (unsigned long long)offset);
}

/* Gives the checksum up to its end. */
static bool read_piece(Source *source, size_t number, uint32_t *sum, cubepy_error *error) {
    source->start = source->end = (uint64_t)number * PIECE_BYTES;
    uint64_t left = source->app.size - source->start;
    size_t size = left < PIECE_BYTES ? (size_t)left : PIECE_BYTES, unchecked = number ? 0 : CHECKED_FROM;
    if (!ask(source, source->start, source->piece, size, error)) return false;
    source->end += size;
    *sum = cubepy_crc32(source->sums[number], source->piece + unchecked, size - unchecked);
    return true;
}

static bool read_source(const Bundle *bundle, uint64_t offset, uint8_t *data, size_t size, cubepy_error *error) {
    Source *source = bundle->source;
    if (source->is_steady) return ask(source, offset, data, size, error);
    for (uint64_t at = offset, end = offset + size, part; at < end; at += part) {
        size_t number = (size_t)(at / PIECE_BYTES);
        uint32_t sum = source->sums[number + 1];
        if ((at < source->start || at >= source->end) && !read_piece(source, number, &sum, error)) return false;
        if (sum != source->sums[number + 1])
            return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle was altered while it was being read");
        part = (end < source->end ? end : source->end) - at;
        memcpy(data + (at - offset), source->piece + (at - source->start), (size_t)part);
    }
    return true;
}

bool cubepy_read_data(const Bundle *bundle, const Buffer *buffer, uint32_t offset, uint8_t *data, uint32_t size,
                      cubepy_error *error) {
    if (!buffer->kept) return read_source(bundle, buffer->start.offset + offset, data, size, error);
    memcpy(data, buffer->kept + offset, size);
    return true;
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
    require(reader, *count <= reader->left / 4, "its index ends early");
    void *items = allocate(reader, *count, item_bytes);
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

static Extent blob(Reader *reader, uint32_t alignment) {
    const uint8_t *at = take(reader, 12);
    uint64_t start = at ? long_at(at) : 0, file_bytes = reader->bundle->source->app.size;
    uint32_t size = at ? word_at(at + 8) : 0;
    bool is_inside = start % alignment == 0 && start <= file_bytes && size <= file_bytes - start;
    return require(reader, is_inside, "data lies outside the file") ? (Extent){start, size} : (Extent){0};
}

static void read_buffer(Reader *reader, Buffer *buffer) {
    Bundle *bundle = reader->bundle;
    buffer->size = within(reader, 1, MAX_BUFFER_BYTES, "a buffer's size");
    if (reader->format > 1) buffer->kind = (Kind)within(reader, 0, RANDOM_STATE, "a buffer's kind");
    Extent data = buffer->start = blob(reader, ALIGNMENT);
    require(reader, buffer->size % ALIGNMENT == 0 && data.size % 4 == 0 && data.size <= buffer->size,
            "a buffer's size is wrong");
    if (reader->format == 1) {
        buffer->kind = data.size ? WEIGHT : SCRATCH;
    } else if (data.size) {
        require(reader, buffer->kind != SCRATCH, "a scratch buffer has data");
        require(reader, data.offset >= reader->data_end, "its data is out of order");
        if (data.offset < reader->data_start) reader->data_start = data.offset;
        reader->data_end = data.offset + data.size;
    }
    bundle->has_state |= buffer->kind == STATE;
    if (buffer->kind == RANDOM_STATE && require(reader, !bundle->random_state, "it has two random states"))
        bundle->random_state = buffer;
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
        require(reader, !code.deflated.size || code.deflated.offset + code.deflated.size <= reader->data_start,
                "its data is out of order");
        if (language < LANGUAGES) kernel->codes[language] = code;
    }
}

static uint32_t buffer_number(Reader *reader) {
    return within(reader, 0, (int64_t)reader->bundle->buffer_count - 1, "a buffer's number");
}

static bool is_scratch(const Reader *reader, uint32_t buffer) {
    return reader->bundle->buffers[buffer].kind == SCRATCH;
}

static uint32_t expression_number(Reader *reader, uint32_t count) {
    return within(reader, 0, (int64_t)count - 1, "an expression's number");
}

static uint32_t *expression_numbers(Reader *reader, const Plan *plan, uint32_t *count) {
    uint32_t *numbers = list(reader, count, sizeof *numbers);
    for (uint32_t k = 0; k < *count; k++) numbers[k] = expression_number(reader, plan->expression_count);
    return numbers;
}

/* The number of a new expression, for a value that format 1 states. */
static uint32_t constant(Reader *reader, Plan *plan, uint64_t value) {
    if (!is_sound(reader)) return 0;
    *reader->constants++ = (Expression){SIZE_CONSTANT, (uint32_t)value, (uint32_t)(value >> 32)};
    return plan->expression_count++;
}

static void read_expression(Reader *reader, const Entry *entry, uint32_t number, Expression *expression) {
    Operation operation = expression->operation = (Operation)within(reader, 0, SIZE_POWER_OF_TWO, "an operation");
    expression->left = operation == SIZE_CONSTANT ? word(reader)
                       : operation == SIZE_DIM    ? within(reader, 0, (int64_t)entry->dim_count - 1, "a dim's number")
                                                  : expression_number(reader, number);
    bool is_binary = operation >= SIZE_ADD && operation <= SIZE_LESS;
    expression->right = operation == SIZE_CONSTANT ? word(reader) : expression_number(reader, is_binary ? number : 1);
}

size_t cubepy_bytes(cubepy_dtype dtype, const uint32_t *shape, uint32_t rank) {
    static const uint8_t element_bytes[] = {1, 1, 1, 4, 4, 2, 2, 4};
    uint64_t size = element_bytes[dtype];
    for (uint32_t k = 0; k < rank; k++)
        if ((size *= shape[k]) > MAX_BUFFER_BYTES) size = (uint64_t)MAX_BUFFER_BYTES + 1; /* a later 0 can save it */
    return (size_t)size;
}

/* Before any run, an input has its dims at their largest, and an output has 0 for each axis that varies. */
static void describe_port(Reader *reader, const Entry *entry, const Plan *plan, Port *port, bool is_input) {
    cubepy_tensor *tensor = &port->tensor;
    tensor->shape = port->shape = allocate(reader, tensor->rank, sizeof *port->shape);
    tensor->dims = port->dims = allocate(reader, tensor->rank, sizeof *port->dims);
    bool is_fixed = true;
    for (uint32_t k = 0; k < tensor->rank && is_sound(reader); k++) {
        const Expression *axis = &plan->expressions[port->axes[k]];
        is_fixed &= axis->operation == SIZE_CONSTANT;
        if (axis->operation == SIZE_CONSTANT) {
            require(reader, !axis->right && axis->left <= INT32_MAX, "an axis is out of range");
            port->shape[k] = axis->left;
        } else if (axis->operation == SIZE_DIM) {
            const cubepy_dim *dim = port->dims[k] = &entry->dims[axis->left];
            if (is_input) port->shape[k] = dim->max - dim->max % dim->multiple_of;
        } else {
            require(reader, !is_input, "an input's axis is neither a constant nor a dim");
        }
    }
    if (!is_sound(reader)) return;
    size_t buffer_bytes = reader->bundle->buffers[port->buffer].size;
    tensor->size = cubepy_bytes(tensor->dtype, port->shape, tensor->rank);
    require(reader, !is_fixed || tensor->size <= buffer_bytes, "a tensor is larger than its buffer");
    port->room = (is_fixed || is_input) && tensor->size < buffer_bytes ? in_whole_words(tensor->size) : buffer_bytes;
}

static void read_ports(Reader *reader, const Entry *entry, Plan *plan, bool is_input) {
    Ports *ports = is_input ? &plan->inputs : &plan->outputs;
    const Ports *first = is_input ? &entry->plans->inputs : &entry->plans->outputs;
    ports->ports = list(reader, &ports->count, sizeof *ports->ports);
    require(reader, ports->count == first->count, "its plans' inputs or outputs differ");
    for (uint32_t k = 0; k < ports->count && is_sound(reader); k++) {
        Port *port = &ports->ports[k];
        cubepy_tensor *own = &port->tensor, *other = &first->ports[k].tensor;
        own->name = text(reader);
        own->dtype = (cubepy_dtype)within(reader, 0, CUBEPY_F32, "a dtype");
        port->buffer = buffer_number(reader);
        own->rank = within(reader, 0, MAX_RANK, "a rank");
        if (!(port->axes = allocate(reader, own->rank, sizeof *port->axes))) return;
        for (uint32_t axis = 0; axis < own->rank; axis++)
            port->axes[axis] = reader->format == 1 ? constant(reader, plan, word(reader))
                                                   : expression_number(reader, plan->expression_count);
        describe_port(reader, entry, plan, port, is_input);
        require(reader, own->dtype == other->dtype && !strcmp(own->name, other->name) &&
                            (!is_input || own->rank == other->rank),
                "its plans' inputs or outputs differ");
        require(reader, !is_input || (port->buffer != FAULT_BUFFER && is_scratch(reader, port->buffer)),
                "an input's buffer is taken");
    }
}

static void read_grid(Reader *reader, Plan *plan, Step *step) {
    uint64_t columns = within(reader, 1, MAX_CUBES_PER_AXIS, "a step's grid");
    step->cubes = constant(reader, plan, columns * within(reader, 1, MAX_CUBES_PER_AXIS, "a step's grid"));
    char *end;
    uint64_t work = strtoull(reader->work, &end, 10);
    step->stated_work = constant(reader, plan, work > INT64_MAX ? INT64_MAX : work);
    reader->work = end;
}

static void read_step(Reader *reader, Plan *plan, Step *step) {
    step->number = reader->bundle->step_count++;
    step->kernel = within(reader, 0, (int64_t)reader->bundle->kernel_count - 1, "a kernel's number");
    if (reader->format == 1) {
        read_grid(reader, plan, step);
    } else {
        step->cubes = expression_number(reader, plan->expression_count);
        step->stated_work = expression_number(reader, plan->expression_count);
    }
    if (!is_sound(reader)) return;
    const Kernel *kernel = &reader->bundle->kernels[step->kernel];
    if (!(step->buffers = allocate(reader, kernel->binding_count + 1, sizeof *step->buffers))) return;
    step->buffers[kernel->binding_count] = FAULT_BUFFER;
    for (uint32_t k = 0; k < kernel->binding_count; k++) step->buffers[k] = buffer_number(reader);
    for (uint32_t k = 0; k < kernel->binding_count; k++) {
        uint32_t uses = 0;
        for (uint32_t other = 0; other < kernel->binding_count; other++)
            uses += step->buffers[other] == step->buffers[k];
        bool is_own = uses == 1 && reader->bundle->buffers[step->buffers[k]].kind != WEIGHT;
        require(reader, !(kernel->written >> k & 1) || is_own,
                "a step writes a weight, or a buffer that it binds twice");
    }
    step->scalars = take(reader, kernel->scalar_bytes);
}

/* Gives the sizes buffer. */
static uint32_t read_sizes(Reader *reader, const Entry *entry, Plan *plan) {
    plan->expressions = list(reader, &plan->expression_count, sizeof *plan->expressions);
    for (uint32_t k = 0; k < plan->expression_count; k++) read_expression(reader, entry, k, &plan->expressions[k]);
    plan->guards = expression_numbers(reader, plan, &plan->guard_count);
    uint32_t buffer = buffer_number(reader);
    plan->words = expression_numbers(reader, plan, &plan->word_count);
    if (plan->word_count)
        require(reader,
                buffer != FAULT_BUFFER && is_scratch(reader, buffer) &&
                    plan->word_count <= reader->bundle->buffers[buffer].size / 4,
                "a plan's sizes buffer is wrong");
    return buffer;
}

static void require_every_dim(Reader *reader, const Entry *entry, const Plan *plan) {
    bool *is_seen = allocate(reader, entry->dim_count, sizeof *is_seen);
    if (!is_seen) return;
    for (const Port *port = plan->inputs.ports; port < plan->inputs.ports + plan->inputs.count; port++)
        for (uint32_t axis = 0; axis < port->tensor.rank; axis++)
            if (port->dims[axis]) is_seen[port->dims[axis] - entry->dims] = true;
    for (uint32_t k = 0; k < entry->dim_count; k++) require(reader, is_seen[k], "a dim is the axis of no input");
}

/* Takes room in the upload, and gives its offset. */
static size_t stage(Reader *reader, size_t size) {
    size_t start = reader->bundle->upload_bytes;
    if (size > MAX_BUFFER_BYTES - start)
        cubepy_fail(reader->error, CUBEPY_OUT_OF_MEMORY, "the bundle's inputs take more than 2 GiB");
    else
        reader->bundle->upload_bytes += size;
    return start;
}

static void list_copies(Reader *reader, Plan *plan, uint32_t sizes_buffer) {
    plan->uploads = allocate(reader, (size_t)plan->inputs.count + 1, sizeof *plan->uploads);
    plan->downloads = allocate(reader, (size_t)plan->outputs.count + 1, sizeof *plan->downloads);
    if (!is_sound(reader)) return;
    size_t word_bytes = 4 * (size_t)plan->word_count;
    for (uint32_t k = 0; k < plan->inputs.count; k++) plan->uploads[k].buffer = plan->inputs.ports[k].buffer;
    plan->uploads[plan->inputs.count] = (Copy){sizes_buffer, stage(reader, word_bytes), word_bytes};
    uint64_t end = FAULT_BYTES;
    for (uint32_t k = 0; k < plan->outputs.count; k++) {
        plan->downloads[k].buffer = plan->outputs.ports[k].buffer;
        end += plan->outputs.ports[k].room;
    }
    plan->downloads[plan->outputs.count] = (Copy){FAULT_BUFFER, 0, FAULT_BYTES};
    if (end > MAX_BUFFER_BYTES) end = MAX_BUFFER_BYTES; /* a run may well need less */
    if (end > reader->bundle->download_bytes) reader->bundle->download_bytes = (size_t)end;
}

static void read_plan(Reader *reader, const Entry *entry, Plan *plan) {
    *reader->next_plan = plan;
    reader->next_plan = &plan->next;
    plan->number = reader->bundle->plan_count++;
    uint32_t sizes_buffer = 0;
    if (reader->format == 1) {
        plan->batch_size = word(reader);
        plan->expressions = reader->constants;
    } else {
        sizes_buffer = read_sizes(reader, entry, plan);
    }
    read_ports(reader, entry, plan, true);
    require_every_dim(reader, entry, plan);
    read_ports(reader, entry, plan, false);
    plan->steps = list(reader, &plan->step_count, sizeof *plan->steps);
    for (uint32_t k = 0; k < plan->step_count; k++) read_step(reader, plan, &plan->steps[k]);
    plan->values = allocate(reader, plan->expression_count, sizeof *plan->values);
    plan->last_sizes = allocate(reader, entry->dim_count, sizeof *plan->last_sizes);
    list_copies(reader, plan, sizes_buffer);
    if (reader->format > 1 && is_sound(reader)) {
        const Port *first = plan->inputs.count && plan->inputs.ports->tensor.rank ? plan->inputs.ports : NULL;
        plan->batch_size = !first ? 1 : first->dims[0] ? 0 : first->shape[0];
    }
}

/* An input is staged before its plan is known, so it has one place for all of them. */
static void stage_inputs(Reader *reader, Entry *entry) {
    const Plan *end = entry->plans + entry->plan_count;
    entry->inputs = allocate(reader, entry->plans->inputs.count, sizeof *entry->inputs);
    for (uint32_t k = 0; entry->inputs && k < entry->plans->inputs.count; k++) {
        Input *input = &entry->inputs[k];
        input->tensor = &entry->plans->inputs.ports[k].tensor;
        for (const Plan *plan = entry->plans; plan < end; plan++)
            if (plan->inputs.ports[k].room > input->room) input->room = plan->inputs.ports[k].room;
        input->staged = stage(reader, input->room);
        for (const Plan *plan = entry->plans; plan < end; plan++) plan->uploads[k].staged = input->staged;
    }
}

static void read_plans(Reader *reader, Entry *entry) {
    entry->sizes = allocate(reader, entry->dim_count, sizeof *entry->sizes);
    entry->plan = entry->plans = list(reader, &entry->plan_count, sizeof *entry->plans);
    for (uint32_t k = 0; k < entry->plan_count && is_sound(reader); k++) read_plan(reader, entry, &entry->plans[k]);
    if (require(reader, entry->plan_count, "it has no plan")) stage_inputs(reader, entry);
}

static void read_entry(Reader *reader, Entry *entry) {
    entry->name = text(reader);
    for (const Entry *other = reader->bundle->entries; other < entry; other++)
        require(reader, strcmp(other->name, entry->name), "two entries have the same name");
    within(reader, 0, 2, "what an entry returns");
    entry->dims = list(reader, &entry->dim_count, sizeof *entry->dims);
    for (cubepy_dim *dim = entry->dims; dim && dim < entry->dims + entry->dim_count; dim++) {
        dim->name = text(reader);
        dim->min = word(reader);
        dim->max = word(reader);
        dim->multiple_of = word(reader);
        bool has_size = dim->multiple_of && dim->min <= dim->max - dim->max % dim->multiple_of;
        require(reader, *dim->name && has_size && dim->max && dim->max <= INT32_MAX, "a dim's bounds are wrong");
    }
    read_plans(reader, entry);
}

static void read_entry_of_format_1(Reader *reader) {
    Bundle *bundle = reader->bundle;
    reader->constants = allocate(reader, reader->left / 4, sizeof *reader->constants); /* each takes a word or more */
    if (!(bundle->entries = allocate(reader, bundle->entry_count = 1, sizeof *bundle->entries))) return;
    bundle->entries->name = reader->work = "";
    for (uint32_t k = 0; k < bundle->note_count; k++)
        if (!strcmp(bundle->notes[k].key, "cubepy.work")) reader->work = bundle->notes[k].text;
    read_plans(reader, bundle->entries);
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
    if (reader->format == 1)
        read_entry_of_format_1(reader);
    else
        bundle->entries = list(reader, &bundle->entry_count, sizeof *bundle->entries);
    for (uint32_t k = 0; reader->format > 1 && k < bundle->entry_count && is_sound(reader); k++)
        read_entry(reader, &bundle->entries[k]);
    return require(reader, bundle->entry_count, "it has no entry") &&
           require(reader, !reader->left, "its index is too long");
}

static bool has_checksum(Source *source, uint32_t stated, cubepy_error *error) {
    uint64_t count = (source->app.size - 1) / PIECE_BYTES + 1;
    source->piece = calloc(count > 1 ? PIECE_BYTES : (size_t)source->app.size, 1);
    source->sums = count < SIZE_MAX ? calloc((size_t)count + 1, sizeof *source->sums) : NULL;
    if (!source->piece || !source->sums) return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
    for (size_t k = 0; k < count; k++)
        if (!read_piece(source, k, &source->sums[k + 1], error)) return false;
    return source->sums[count] == stated ||
           cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle was altered or damaged: its checksum does not match");
}

static bool read_header(Source *source, uint8_t header[HEADER_BYTES], cubepy_error *error) {
    static const uint8_t magic[] = {0x89, 'C', 'U', 'B', 'E', '\r', '\n', 0x1A};
    unsigned long long size = source->app.size;
    if (!ask(source, 0, header, size < HEADER_BYTES ? (size_t)size : HEADER_BYTES, error)) return false;
    if (memcmp(header, magic, size < sizeof magic ? (size_t)size : sizeof magic))
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "this is not a cubepy bundle. Make one with `cubepy export`.");
    if (size < HEADER_BYTES)
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE,
                           "the bundle is truncated: it has %llu bytes, which is less than a header", size);
    unsigned long long format = word_at(header + 8), stated = long_at(header + 16);
    if (format > CUBEPY_FORMAT)
        return cubepy_fail(error, CUBEPY_NEWER_BUNDLE,
                           "the bundle has format %llu, which is newer than %d. Upgrade the player.", format,
                           CUBEPY_FORMAT);
    if (size < stated)
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle is truncated: it has %llu of its %llu bytes", size,
                           stated);
    if (size > stated)
        return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle was altered: it has %llu bytes, and should have %llu",
                           size, stated);
    return has_checksum(source, word_at(header + 12), error);
}

/* A reset needs it when the source is gone. */
static bool keep_start_of_state(Reader *reader) {
    Bundle *bundle = reader->bundle;
    for (Buffer *buffer = bundle->buffers; buffer < bundle->buffers + bundle->buffer_count; buffer++) {
        if (buffer->kind != STATE) continue;
        uint8_t *data = allocate(reader, buffer->start.size, 1);
        if (!data || !cubepy_read_data(bundle, buffer, 0, data, buffer->start.size, reader->error)) return false;
        buffer->kept = data;
    }
    return true;
}

bool cubepy_read_bundle(Bundle *bundle, cubepy_error *error) {
    uint8_t header[HEADER_BYTES] = {0};
    if (!read_header(bundle->source, header, error)) return false;
    uint64_t index_end = long_at(header + 24), size = bundle->source->app.size;
    Reader reader = {.bundle = bundle,
                     .error = error,
                     .format = word_at(header + 8),
                     .data_start = size,
                     .data_end = index_end,
                     .next_plan = &bundle->plans};
    if (!require(&reader, reader.format && index_end >= HEADER_BYTES && index_end <= size, "its header is wrong"))
        return false;
    reader.left = (size_t)index_end == index_end ? (size_t)index_end - HEADER_BYTES : SIZE_MAX;
    uint8_t *index = allocate(&reader, reader.left, 1);
    reader.at = index;
    return index && read_source(bundle, HEADER_BYTES, index, reader.left, error) && read_index(&reader) &&
           keep_start_of_state(&reader);
}

static bool inflate_code(const Bundle *bundle, const Code *code, uint8_t *inflated, cubepy_error *error) {
    uint8_t *deflated = calloc(code->deflated.size ? code->deflated.size : 1, 1);
    if (!deflated) return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
    bool is_done = read_source(bundle, code->deflated.offset, deflated, code->deflated.size, error) &&
                   cubepy_inflate((Blob){deflated, code->deflated.size}, inflated, code->size);
    free(deflated);
    return is_done || cubepy_malformed(error, "a kernel's code does not inflate");
}

char *cubepy_code(const Bundle *bundle, const Kernel *kernel, Language language, cubepy_error *error) {
    const Code *code = &kernel->codes[language];
    char *inflated = code->entry_point ? calloc((size_t)code->size + 1, 1) : NULL;
    if (!code->entry_point)
        cubepy_fail(error, CUBEPY_UNSUPPORTED, "the bundle has no code of kernel `%s` for this driver", kernel->name);
    else if (!inflated)
        cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
    else if (code->watched)
        return memcpy(inflated, code->watched, code->size);
    else if (inflate_code(bundle, code, (uint8_t *)inflated, error))
        return inflated;
    free(inflated);
    return NULL;
}
