/* libFuzzer's entry to the reader, and to the sizing of runs. The header's size and checksum are made right first,
   so that they bar nothing. The driver has no GPU, and touches every byte that a real one would be told it may.
   The input ends with what the "kernels" report, and then with the sizes that the app asks for. */

#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { MAX_TOUCHED = 1 << 20, ROUNDS = 2, DIMS = 4, TAIL_BYTES = FAULT_BYTES + 4 * ROUNDS * DIMS };

static const uint8_t *fault;
static volatile size_t sum;

static void touch(const uint8_t *data, size_t size) { sum += size ? data[0] + data[size - 1] : 0; }

static bool open_driver(Gpu *gpu, Bundle *bundle, cubepy_error *error) {
    Limits limits = {FEATURE_F16, 1024, 1 << 16, MAX_BINDINGS, 1 << 30};
    for (uint32_t k = 0; k < bundle->kernel_count; k++)
        for (Language language = SPIRV; language < LANGUAGES; language++) {
            cubepy_error ignored = {CUBEPY_OK, ""};
            if (bundle->kernels[k].codes[language].size < MAX_TOUCHED)
                free(cubepy_code(bundle, &bundle->kernels[k], language, &ignored));
        }
    if (!cubepy_fits(bundle, &limits, "the fuzzer", error)) return false;
    if (bundle->upload_bytes > MAX_TOUCHED || bundle->download_bytes > MAX_TOUCHED)
        return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "too large to fuzz");
    gpu->upload = cubepy_allocate(bundle, bundle->upload_bytes, 1, error);
    gpu->download = cubepy_allocate(bundle, bundle->download_bytes, 1, error);
    return !error->status;
}

static bool fill_buffers(Gpu *gpu, const Bundle *bundle, Filling filling, cubepy_error *error) {
    (void)gpu;
    for (const Buffer *buffer = bundle->buffers; buffer < bundle->buffers + bundle->buffer_count; buffer++) {
        uint8_t last[4];
        if (buffer->start.size > buffer->size) abort();
        if (is_filled(buffer, filling) && buffer->start.size &&
            !cubepy_read_data(bundle, buffer, buffer->start.size - 4, last, 4, error))
            abort();
    }
    return true;
}

static void touch_copies(const Bundle *bundle, const Copy *copies, uint32_t count, const uint8_t *staging) {
    for (const Copy *copy = copies; copy < copies + count; copy++) {
        if (copy->size > bundle->buffers[copy->buffer].size || copy->size % 4 || copy->staged % 4) abort();
        touch(staging + copy->staged, copy->size);
    }
}

static bool run_plan(Gpu *gpu, const Bundle *bundle, Plan *plan, cubepy_error *error) {
    touch_copies(bundle, plan->uploads, plan->inputs.count + 1, gpu->upload);
    touch_copies(bundle, plan->downloads, plan->outputs.count + 1, gpu->download);
    if (plan->number >= bundle->plan_count) abort();
    for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        const Kernel *kernel = &bundle->kernels[step->kernel];
        if (kernel->binding_count > MAX_BINDINGS || kernel->scalar_bytes > MAX_SCALAR_BYTES) abort();
        for (uint32_t k = 0; k < kernel->binding_count; k++) sum += bundle->buffers[step->buffers[k]].size;
        if (step->columns > MAX_CUBES_PER_AXIS || step->rows > MAX_CUBES_PER_AXIS ||
            step->number >= bundle->step_count || (int64_t)step->columns * step->rows < plan->values[step->cubes] ||
            cubepy_submission_end(gpu, plan, step) <= step)
            abort();
        touch(step->scalars, kernel->scalar_bytes);
    }
    memcpy(gpu->download, fault, FAULT_BYTES);
    return !error->status;
}

static void close_driver(Gpu *gpu, const Bundle *bundle) { (void)gpu, (void)bundle; }

static uint8_t tensor[MAX_TOUCHED];

/* A dim's name chooses which of `sizes` it takes. */
static void run_entry(cubepy_model *model, const uint8_t *sizes) {
    const cubepy_tensor *port;
    cubepy_error error;
    for (size_t k = 0; (port = cubepy_input(model, k)); k++) {
        uint32_t shape[MAX_RANK];
        for (uint32_t axis = 0; axis < port->rank; axis++) {
            const cubepy_dim *dim = port->dims[axis];
            shape[axis] = dim ? word_at(sizes + 4 * ((uint8_t)*dim->name % DIMS)) : port->shape[axis];
        }
        cubepy_set_shape(model, port->name, shape, port->rank, NULL);
        cubepy_set_input(model, port->name, tensor, cubepy_input(model, k)->size, NULL);
    }
    cubepy_run(model, &error);
    sum += strlen(error.message);
    for (size_t k = 0; (port = cubepy_output(model, k)); k++) {
        touch((const uint8_t *)port->shape, 4 * port->rank);
        cubepy_get_output(model, port->name, tensor, port->size, NULL);
    }
}

static int read_input(void *file, uint64_t offset, void *data, size_t size) {
    memcpy(data, (uint8_t *)file + offset, size);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const cubepy_driver driver = {sizeof(Gpu), open_driver, fill_buffers, run_plan, close_driver};
    if (size < TAIL_BYTES) return 0;
    fault = data + (size -= TAIL_BYTES);
    uint8_t *file = memcpy(malloc(size), data, size);
    if (size >= 24) {
        put_word(file + 16, (uint32_t)size);
        put_word(file + 20, 0);
        put_word(file + 12, cubepy_crc32(0, file + 16, size - 16));
    }
    cubepy_error error;
    cubepy_model *model = cubepy_load_source(&(cubepy_source){size, read_input, file}, &driver, NULL, 0, &error);
    free(file); /* so that any later use of it is caught */
    if (!model == !error.status || (!model && !strlen(error.message))) abort();
    sum += (size_t)cubepy_metadata(model, "author");
    for (size_t entry = 0; entry < 4 && cubepy_entry(model, entry); entry++)
        for (size_t round = 0; round < ROUNDS; round++) {
            cubepy_set_entry(model, cubepy_entry(model, entry), NULL);
            cubepy_set_batch_size(model, cubepy_batch_size(model, round), NULL);
            run_entry(model, fault + FAULT_BYTES + 4 * DIMS * round);
            cubepy_reset(model, NULL);
            cubepy_seed(model, sum, NULL);
        }
    cubepy_free(model);
    return 0;
}
