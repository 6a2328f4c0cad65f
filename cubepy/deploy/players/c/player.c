/* The public functions, and the checks that all drivers share. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"
#include "sizes.h"

struct cubepy_model {
    Bundle bundle;
    const cubepy_driver *driver;
    Gpu *gpu;
    Entry *entry;
    uint8_t seed[SEED_BYTES];
    bool has_outputs, has_failed, needs_reset;
};

/* Messages are UTF-8, and JNI aborts on half a character. */
static void drop_cut_character(char *message) {
    size_t end = strlen(message);
    while (end && (message[end - 1] & 0xC0) == 0x80) end--;
    if (end && message[end - 1] & 0x80) message[end - 1] = '\0';
}

bool cubepy_fail(cubepy_error *error, cubepy_status status, const char *format, ...) {
    if (error->status != CUBEPY_OK) return false;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof error->message) drop_cut_character(error->message);
    error->status = status;
    return false;
}

bool cubepy_malformed(cubepy_error *error, const char *problem) {
    return cubepy_fail(error, CUBEPY_BAD_BUNDLE, "the bundle is malformed: %s", problem);
}

static bool is_within(const Kernel *kernel, uint32_t need, uint32_t limit, const char *what, const char *device,
                      cubepy_error *error) {
    return need <= limit || cubepy_fail(error, CUBEPY_UNSUPPORTED, "kernel `%s` needs %lu %s, and %s allows %lu",
                                        kernel->name, (unsigned long)need, what, device, (unsigned long)limit);
}

bool cubepy_fits(const Bundle *bundle, const Limits *limits, const char *device, cubepy_error *error) {
    for (const Kernel *kernel = bundle->kernels; kernel < bundle->kernels + bundle->kernel_count; kernel++) {
        uint32_t missing = kernel->features & ~limits->features;
        if (missing)
            return cubepy_fail(error, CUBEPY_UNSUPPORTED,
                               "kernel `%s` needs %s, which %s lacks. Export with the portable profile.", kernel->name,
                               missing & FEATURE_F16 ? "f16 arithmetic" : "plane operations", device);
        if (!is_within(kernel, kernel->units, limits->units, "units in a cube", device, error) ||
            !is_within(kernel, kernel->shared_bytes, limits->shared_bytes, "bytes of shared memory", device, error) ||
            !is_within(kernel, kernel->binding_count, limits->bindings, "buffers", device, error))
            return false;
    }
    for (uint32_t k = 0; k < bundle->buffer_count; k++)
        if (bundle->buffers[k].size > limits->buffer_bytes)
            return cubepy_fail(error, CUBEPY_UNSUPPORTED, "a buffer of %lu bytes is larger than %s allows",
                               (unsigned long)bundle->buffers[k].size, device);
    return true;
}

/* A modest GPU of its kind takes about 0.2 s for that much. */
const Step *cubepy_submission_end(const Gpu *gpu, const Plan *plan, const Step *first) {
    const Step *step = first;
    for (double left = gpu->is_discrete ? 200e9 : 40e9; step < plan->steps + plan->step_count; step++)
        if ((left -= step->work) < 0 && step > first) break;
    return step;
}

static bool watch_kernel(Bundle *bundle, const Step *step, Watcher *watcher, cubepy_error *error) {
    Kernel *kernel = &bundle->kernels[step->kernel];
    Watch watch = {0, step->kernel + 1, false};
    while (step->buffers[watch.binding] != FAULT_BUFFER) watch.binding++;
    watch.is_bound = watch.binding < kernel->binding_count;
    char *code = cubepy_code(bundle, kernel, SPIRV, error);
    Code *result = &kernel->codes[SPIRV];
    bool is_done = code && watch.binding < MAX_BINDINGS && watcher(bundle, code, watch, result, error);
    free(code);
    if (!is_done)
        return cubepy_fail(error, CUBEPY_UNSUPPORTED, "kernel `%s` cannot be made to notice loops that llvmpipe cuts",
                           kernel->name);
    if (result->watched && !watch.is_bound) kernel->written |= 1u << kernel->binding_count++;
    return true;
}

bool cubepy_watch_loops(Bundle *bundle, const char *device, Watcher *watcher, cubepy_error *error) {
    if (!strstr(device, "llvmpipe")) return true;
    bool *is_seen = cubepy_allocate(bundle, bundle->kernel_count, sizeof *is_seen, error);
    for (const Plan *plan = bundle->plans; is_seen && plan; plan = plan->next)
        for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
            if (!is_seen[step->kernel] && !watch_kernel(bundle, step, watcher, error)) return false;
            is_seen[step->kernel] = true;
        }
    return is_seen;
}

cubepy_error *cubepy_begin(cubepy_error *error, cubepy_error *spare) {
    error = error ? error : spare;
    error->status = CUBEPY_OK;
    error->message[0] = '\0';
    return error;
}

bool cubepy_is_given(const void *pointer, const char *what, cubepy_error *error) {
    return pointer || cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "%s is NULL", what);
}

static int read_memory(void *bytes, uint64_t offset, void *data, size_t size) {
    memcpy(data, (const uint8_t *)bytes + offset, size);
    return 0;
}

static cubepy_model *load(const cubepy_source *source, const cubepy_driver *driver, const Blob *cache,
                          cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    if (!cubepy_is_given(source && source->read ? source : NULL, "the bundle", error) ||
        !cubepy_is_given(driver, "the driver", error))
        return NULL;
    cubepy_model *model = calloc(1, sizeof *model);
    if (!model) {
        cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
        return NULL;
    }
    Bundle *bundle = &model->bundle;
    model->driver = driver;
    Source checked = {.app = *source, .is_steady = source->read == read_memory};
    bundle->source = &checked;
    if (cubepy_read_bundle(bundle, error)) model->gpu = cubepy_allocate(bundle, 1, driver->state_bytes, error);
    if (model->gpu) model->gpu->old_cache = cache;
    bool is_loaded =
        model->gpu && driver->open(model->gpu, bundle, error) && driver->fill(model->gpu, bundle, LOADING, error);
    free(checked.piece);
    free(checked.sums);
    bundle->source = NULL;
    model->entry = bundle->entries;
    if (!is_loaded) cubepy_free(model);
    return is_loaded ? model : NULL;
}

cubepy_model *cubepy_load(const void *bytes, size_t size, const cubepy_driver *driver, cubepy_error *error) {
    cubepy_source source = {size, read_memory, (void *)bytes};
    return load(bytes ? &source : NULL, driver, NULL, error);
}

cubepy_model *cubepy_load_cached(const void *bytes, size_t size, const cubepy_driver *driver, const void *cache,
                                 size_t cache_size, cubepy_error *error) {
    cubepy_source source = {size, read_memory, (void *)bytes};
    return cubepy_load_source(bytes ? &source : NULL, driver, cache, cache_size, error);
}

cubepy_model *cubepy_load_source(const cubepy_source *source, const cubepy_driver *driver, const void *cache,
                                 size_t cache_size, cubepy_error *error) {
    return load(source, driver, &(Blob){cache, cache ? (uint32_t)cache_size : 0}, error);
}

const void *cubepy_cache(const cubepy_model *model, size_t *size) {
    if (size) *size = model ? model->gpu->cache.size : 0;
    return model ? model->gpu->cache.data : NULL;
}

void cubepy_free(cubepy_model *model) {
    if (!model) return;
    if (model->gpu) model->driver->close(model->gpu, &model->bundle);
    cubepy_free_bundle(&model->bundle);
    free(model);
}

const char *cubepy_entry(const cubepy_model *model, size_t index) {
    return model && index < model->bundle.entry_count ? model->bundle.entries[index].name : NULL;
}

const cubepy_tensor *cubepy_input(const cubepy_model *model, size_t index) {
    return model && index < model->entry->plan->inputs.count ? model->entry->inputs[index].tensor : NULL;
}

const cubepy_tensor *cubepy_output(const cubepy_model *model, size_t index) {
    const Ports *outputs = model ? &model->entry->plan->outputs : NULL;
    return outputs && index < outputs->count ? &outputs->ports[index].tensor : NULL;
}

/* Plans that differ only in their guards share a batch size. */
static Plan *first_plan_for(const Entry *entry, uint32_t batch_size) {
    for (Plan *plan = entry->plans; plan < entry->plans + entry->plan_count; plan++)
        if (plan->batch_size == batch_size) return plan;
    return NULL;
}

uint32_t cubepy_batch_size(const cubepy_model *model, size_t index) {
    for (uint32_t k = 0; model && k < model->entry->plan_count; k++) {
        const Plan *plan = &model->entry->plans[k];
        if (first_plan_for(model->entry, plan->batch_size) == plan && !index--) return plan->batch_size;
    }
    return 0;
}

const char *cubepy_metadata(const cubepy_model *model, const char *key) {
    for (uint32_t k = 0; model && key && k < model->bundle.note_count; k++)
        if (!strcmp(model->bundle.notes[k].key, key)) return model->bundle.notes[k].text;
    return NULL;
}

const char *cubepy_device_name(const cubepy_model *model) { return model ? model->gpu->name : NULL; }

cubepy_status cubepy_set_entry(cubepy_model *model, const char *name, cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    if (!cubepy_is_given(model, "the model", error) || !cubepy_is_given(name, "the name", error)) return error->status;
    for (Entry *entry = model->bundle.entries; entry < model->bundle.entries + model->bundle.entry_count; entry++) {
        if (strcmp(entry->name, name)) continue;
        model->has_outputs &= entry == model->entry;
        model->entry = entry;
        return CUBEPY_OK;
    }
    cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "the bundle has no entry `%s`", name);
    return error->status;
}

cubepy_status cubepy_set_batch_size(cubepy_model *model, uint32_t batch_size, cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    if (!cubepy_is_given(model, "the model", error)) return error->status;
    Entry *entry = model->entry;
    if (entry->plan->batch_size == batch_size && has_fixed_axes(entry, entry->plan)) return CUBEPY_OK;
    Plan *plan = first_plan_for(entry, batch_size);
    if (!plan) {
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "the bundle was not exported for batch size %lu%s",
                    (unsigned long)batch_size, entry->dim_count ? ". Give a dim's size with cubepy_set_shape." : "");
        return error->status;
    }
    for (uint32_t k = 0; k < plan->inputs.count; k++) {
        entry->inputs[k].tensor = &plan->inputs.ports[k].tensor;
        entry->inputs[k].is_set = false;
    }
    entry->plan = plan;
    model->has_outputs = false;
    return CUBEPY_OK;
}

static bool find_port(const Ports *ports, const char *what, const char *name, uint32_t *number, cubepy_error *error) {
    if (!cubepy_is_given(name, "the name", error)) return false;
    for (*number = 0; *number < ports->count; ++*number)
        if (!strcmp(ports->ports[*number].tensor.name, name)) return true;
    return cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "the bundle has no %s `%s`", what, name);
}

static bool is_its_size(const cubepy_tensor *tensor, const char *what, const void *data, size_t size,
                        const char *advice, cubepy_error *error) {
    if (size && !cubepy_is_given(data, "the data", error)) return false;
    return tensor->size == size || cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "%s `%s` has %zu bytes, not %zu%s", what,
                                               tensor->name, tensor->size, size, advice);
}

cubepy_status cubepy_set_shape(cubepy_model *model, const char *name, const uint32_t *shape, uint32_t rank,
                               cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    uint32_t number;
    if (!cubepy_is_given(model, "the model", error) || (rank && !cubepy_is_given(shape, "the shape", error)) ||
        !find_port(&model->entry->plan->inputs, "input", name, &number, error))
        return error->status;
    Input *input = &model->entry->inputs[number];
    if (rank != input->tensor->rank)
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "input `%s` has %lu axes, not %lu", name,
                    (unsigned long)input->tensor->rank, (unsigned long)rank);
    if (error->status || !rank || !memcmp(shape, input->tensor->shape, rank * sizeof *shape) ||
        !takes_shape(model->entry, number, shape, error))
        return error->status;
    input->own = model->entry->plans->inputs.ports[number].tensor;
    input->own.shape = memcpy(input->shape, shape, rank * sizeof *shape);
    input->own.size = cubepy_bytes(input->own.dtype, shape, rank);
    input->tensor = &input->own;
    input->is_set = false;
    return CUBEPY_OK;
}

cubepy_status cubepy_set_input(cubepy_model *model, const char *name, const void *data, size_t size,
                               cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    uint32_t number;
    if (!cubepy_is_given(model, "the model", error) ||
        !find_port(&model->entry->plan->inputs, "input", name, &number, error))
        return error->status;
    Input *input = &model->entry->inputs[number];
    const char *advice = model->entry->dim_count ? ". Give its shape first, with cubepy_set_shape." : "";
    if (is_its_size(input->tensor, "input", data, size, advice, error) && size > input->room)
        cubepy_malformed(error, "a tensor is larger than its buffer");
    if (error->status) return error->status;
    uint8_t *staged = model->gpu->upload + input->staged;
    if (size) memcpy(staged, data, size);
    memset(staged + size, 0, in_whole_words(size) - size);
    input->is_set = true;
    return CUBEPY_OK;
}

/* In the message, each of the bytes 1 to 4 stands for the next word that the kernel reported. */
static void describe_fault(const Bundle *bundle, const uint8_t *fault, cubepy_error *error) {
    uint32_t kernel = word_at(fault) - 1, site = word_at(fault + 4), next = 8;
    if (kernel >= bundle->kernel_count || site >= bundle->kernels[kernel].fault_count) {
        cubepy_fail(error, CUBEPY_BAD_BUNDLE, "a kernel reported a fault that the bundle does not list");
        return;
    }
    char message[sizeof error->message + 32], *end = message;
    for (const char *at = bundle->kernels[kernel].faults[site]; *at && end < message + sizeof error->message; at++) {
        if (*at < 1 || *at > 4 || next == FAULT_BYTES) {
            *end++ = *at;
            continue;
        }
        union {
            uint32_t u32;
            int32_t i32;
            float f32;
        } value = {word_at(fault + next)};
        next += 4;
        end += *at == 1   ? snprintf(end, 32, "%ld", (long)value.i32)
               : *at == 2 ? snprintf(end, 32, "%lu", (unsigned long)value.u32)
               : *at == 3 ? snprintf(end, 32, "%g", (double)value.f32)
                          : snprintf(end, 32, "%s", value.u32 ? "True" : "False");
    }
    *end = '\0';
    cubepy_fail(error, CUBEPY_KERNEL_FAULT, "%s", message);
}

static void require_whole_loops(const Bundle *bundle, const uint8_t *fault, cubepy_error *error) {
    uint32_t kernel = word_at(fault + 4 * CUT_LOOPS_WORD) - 1;
    if (kernel < bundle->kernel_count)
        cubepy_fail(error, CUBEPY_UNSUPPORTED,
                    "kernel `%s` ran out of loop iterations, so its results cannot be trusted. This software driver "
                    "(an old llvmpipe or lavapipe) stops loops after about 65,535 iterations in all per unit. "
                    "Upgrade Mesa.",
                    bundle->kernels[kernel].name);
}

static bool is_working(const cubepy_model *model, cubepy_error *error) {
    return !model->has_failed ||
           cubepy_fail(error, CUBEPY_DEVICE_FAILED, "the device failed earlier. Load the model again.");
}

static bool is_ready(const cubepy_model *model, cubepy_error *error) {
    const Input *inputs = model->entry->inputs;
    for (const Input *input = inputs; input < inputs + model->entry->plan->inputs.count; input++)
        if (!input->is_set)
            return cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "input `%s` has not been set", input->tensor->name);
    if (is_working(model, error) && model->needs_reset)
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "a run failed, and left the state unspecified. Call cubepy_reset.");
    return !error->status;
}

cubepy_status cubepy_run(cubepy_model *model, cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    if (!cubepy_is_given(model, "the model", error)) return error->status;
    const Bundle *bundle = &model->bundle;
    model->has_outputs = false;
    Plan *plan = is_ready(model, error) ? choose_plan(model->entry, error) : NULL;
    if (!plan || !size_plan(bundle, model->entry, plan, model->gpu->upload, error)) return error->status;
    model->entry->plan = plan;
    model->has_failed = !model->driver->run(model->gpu, bundle, plan, error);
    if (error->status == CUBEPY_OK) require_whole_loops(bundle, model->gpu->download, error);
    if (error->status == CUBEPY_OK && word_at(model->gpu->download))
        describe_fault(bundle, model->gpu->download, error);
    model->has_outputs = error->status == CUBEPY_OK;
    model->needs_reset = !model->has_outputs && bundle->has_state;
    return error->status;
}

cubepy_status cubepy_get_output(const cubepy_model *model, const char *name, void *data, size_t size,
                                cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    uint32_t number;
    if (!cubepy_is_given(model, "the model", error) ||
        !find_port(&model->entry->plan->outputs, "output", name, &number, error))
        return error->status;
    if (!model->has_outputs)
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "there are no outputs until a run succeeds");
    else if (is_its_size(cubepy_output(model, number), "output", data, size, "", error) && size)
        memcpy(data, model->gpu->download + model->entry->plan->downloads[number].staged, size);
    return error->status;
}

cubepy_status cubepy_reset(cubepy_model *model, cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    if (!cubepy_is_given(model, "the model", error) || !is_working(model, error) || !model->bundle.has_state)
        return error->status;
    model->has_failed = !model->driver->fill(model->gpu, &model->bundle, RESETTING, error);
    model->needs_reset = false;
    return error->status;
}

cubepy_status cubepy_seed(cubepy_model *model, uint64_t seed, cubepy_error *error) {
    cubepy_error spare;
    error = cubepy_begin(error, &spare);
    if (!cubepy_is_given(model, "the model", error) || !is_working(model, error) || !model->bundle.random_state)
        return error->status;
    put_word(model->seed, (uint32_t)seed);
    put_word(model->seed + 4, (uint32_t)(seed >> 32));
    model->bundle.random_state->kept = model->seed;
    model->bundle.random_state->start.size = SEED_BYTES;
    model->has_failed = !model->driver->fill(model->gpu, &model->bundle, SEEDING, error);
    return error->status;
}
