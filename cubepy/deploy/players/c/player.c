/* The public functions, and the checks that all drivers share. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

struct cubepy_model {
    Bundle bundle;
    const cubepy_driver *driver;
    Gpu *gpu;
    uint32_t plan;
    bool has_outputs, has_failed;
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
    char *code = cubepy_code(kernel, SPIRV, error);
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
    for (const Plan *plan = bundle->plans; is_seen && plan < bundle->plans + bundle->plan_count; plan++)
        for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
            if (!is_seen[step->kernel] && !watch_kernel(bundle, step, watcher, error)) return false;
            is_seen[step->kernel] = true;
        }
    return is_seen;
}

/* The caller's error, cleared, or else the spare. */
static cubepy_error *begin(cubepy_error *error, cubepy_error *spare) {
    error = error ? error : spare;
    error->status = CUBEPY_OK;
    error->message[0] = '\0';
    return error;
}

static bool is_given(const void *pointer, const char *what, cubepy_error *error) {
    return pointer || cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "%s is NULL", what);
}

static cubepy_model *load(const void *bytes, size_t size, const cubepy_driver *driver, const Blob *cache,
                          cubepy_error *error) {
    cubepy_error spare;
    error = begin(error, &spare);
    if (!is_given(bytes, "the bundle", error) || !is_given(driver, "the driver", error)) return NULL;
    cubepy_model *model = calloc(1, sizeof *model);
    if (!model) {
        cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
        return NULL;
    }
    model->driver = driver;
    if (cubepy_read_bundle(&model->bundle, bytes, size, error))
        model->gpu = cubepy_allocate(&model->bundle, 1, driver->state_bytes, error);
    if (model->gpu) model->gpu->old_cache = cache;
    if (model->gpu && driver->open(model->gpu, &model->bundle, error)) return model;
    cubepy_free(model);
    return NULL;
}

cubepy_model *cubepy_load(const void *bytes, size_t size, const cubepy_driver *driver, cubepy_error *error) {
    return load(bytes, size, driver, NULL, error);
}

cubepy_model *cubepy_load_cached(const void *bytes, size_t size, const cubepy_driver *driver, const void *cache,
                                 size_t cache_size, cubepy_error *error) {
    return load(bytes, size, driver, &(Blob){cache, cache ? (uint32_t)cache_size : 0}, error);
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

static Plan *plan_of(const cubepy_model *model) { return &model->bundle.plans[model->plan]; }

static const cubepy_tensor *tensor_at(const Ports *ports, size_t index) {
    return index < ports->count ? &ports->ports[index].tensor : NULL;
}

const cubepy_tensor *cubepy_input(const cubepy_model *model, size_t index) {
    return model ? tensor_at(&plan_of(model)->inputs, index) : NULL;
}

const cubepy_tensor *cubepy_output(const cubepy_model *model, size_t index) {
    return model ? tensor_at(&plan_of(model)->outputs, index) : NULL;
}

uint32_t cubepy_batch_size(const cubepy_model *model, size_t index) {
    return model && index < model->bundle.plan_count ? model->bundle.plans[index].batch_size : 0;
}

const char *cubepy_metadata(const cubepy_model *model, const char *key) {
    for (uint32_t k = 0; model && key && k < model->bundle.note_count; k++)
        if (!strcmp(model->bundle.notes[k].key, key)) return model->bundle.notes[k].text;
    return NULL;
}

const char *cubepy_device_name(const cubepy_model *model) { return model ? model->gpu->name : NULL; }

cubepy_status cubepy_set_batch_size(cubepy_model *model, uint32_t batch_size, cubepy_error *error) {
    cubepy_error spare;
    error = begin(error, &spare);
    if (!is_given(model, "the model", error) || plan_of(model)->batch_size == batch_size) return error->status;
    for (uint32_t number = 0; number < model->bundle.plan_count; number++) {
        Plan *plan = &model->bundle.plans[number];
        if (plan->batch_size != batch_size) continue;
        for (uint32_t k = 0; k < plan->inputs.count; k++) plan->inputs.ports[k].is_set = false;
        model->plan = number;
        model->has_outputs = false;
        return CUBEPY_OK;
    }
    cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "the bundle was not exported for batch size %lu",
                (unsigned long)batch_size);
    return error->status;
}

static Port *find_port(const Ports *ports, const char *what, const char *name, const void *data, size_t size,
                       cubepy_error *error) {
    if (!is_given(name, "the name", error) || (size && !is_given(data, "the data", error))) return NULL;
    for (Port *port = ports->ports; port < ports->ports + ports->count; port++) {
        if (strcmp(port->tensor.name, name)) continue;
        if (port->tensor.size == size) return port;
        cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "%s `%s` has %zu bytes, not %zu", what, name, port->tensor.size, size);
    }
    cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "the bundle has no %s `%s`", what, name);
    return NULL;
}

cubepy_status cubepy_set_input(cubepy_model *model, const char *name, const void *data, size_t size,
                               cubepy_error *error) {
    cubepy_error spare;
    error = begin(error, &spare);
    if (!is_given(model, "the model", error)) return error->status;
    Port *port = find_port(&plan_of(model)->inputs, "input", name, data, size, error);
    if (!port) return error->status;
    if (size) memcpy(model->gpu->upload + port->staged, data, size);
    port->is_set = true;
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

cubepy_status cubepy_run(cubepy_model *model, cubepy_error *error) {
    cubepy_error spare;
    error = begin(error, &spare);
    if (!is_given(model, "the model", error)) return error->status;
    const Ports *inputs = &plan_of(model)->inputs;
    for (const Port *port = inputs->ports; port < inputs->ports + inputs->count; port++)
        if (!port->is_set) cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "input `%s` has not been set", port->tensor.name);
    if (model->has_failed) cubepy_fail(error, CUBEPY_DEVICE_FAILED, "the device failed earlier. Load the model again.");
    if (error->status == CUBEPY_OK)
        model->has_failed = !model->driver->run(model->gpu, &model->bundle, model->plan, error);
    if (error->status == CUBEPY_OK) require_whole_loops(&model->bundle, model->gpu->download, error);
    if (error->status == CUBEPY_OK && word_at(model->gpu->download))
        describe_fault(&model->bundle, model->gpu->download, error);
    model->has_outputs = error->status == CUBEPY_OK;
    return error->status;
}

cubepy_status cubepy_get_output(const cubepy_model *model, const char *name, void *data, size_t size,
                                cubepy_error *error) {
    cubepy_error spare;
    error = begin(error, &spare);
    if (!is_given(model, "the model", error)) return error->status;
    const Port *port = find_port(&plan_of(model)->outputs, "output", name, data, size, error);
    if (!model->has_outputs) cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "there are no outputs until a run succeeds");
    if (error->status == CUBEPY_OK && size) memcpy(data, model->gpu->download + port->staged, size);
    return error->status;
}
