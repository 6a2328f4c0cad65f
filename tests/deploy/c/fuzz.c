/* libFuzzer's entry to the reader. The header's size and checksum are made right first, so that they bar nothing.
   The driver has no GPU, and touches every byte that a real one would be told it may. */

#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { MAX_TOUCHED = 1 << 20 };

static const uint8_t *fault; /* what the "kernels" report: the input's last bytes */
static volatile size_t sum;

static void touch(const uint8_t *data, size_t size) { sum += size ? data[0] + data[size - 1] : 0; }

static bool open_driver(Gpu *gpu, Bundle *bundle, cubepy_error *error) {
    Limits limits = {FEATURE_F16, 1024, 1 << 16, MAX_BINDINGS, 1 << 30};
    for (uint32_t k = 0; k < bundle->buffer_count; k++) {
        if (bundle->buffers[k].start.size > bundle->buffers[k].size) abort();
        touch(bundle->buffers[k].start.data, bundle->buffers[k].start.size);
    }
    for (uint32_t k = 0; k < bundle->kernel_count; k++)
        for (Language language = SPIRV; language < LANGUAGES; language++) {
            cubepy_error ignored = {CUBEPY_OK, ""};
            if (bundle->kernels[k].codes[language].size < MAX_TOUCHED)
                free(cubepy_code(&bundle->kernels[k], language, &ignored));
        }
    if (!cubepy_fits(bundle, &limits, "the fuzzer", error)) return false;
    if (bundle->upload_bytes > MAX_TOUCHED || bundle->download_bytes > MAX_TOUCHED)
        return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "too large to fuzz");
    gpu->upload = cubepy_allocate(bundle, bundle->upload_bytes, 1, error);
    gpu->download = cubepy_allocate(bundle, bundle->download_bytes, 1, error);
    return !error->status;
}

static void touch_ports(const Bundle *bundle, const Ports *ports, const uint8_t *staging) {
    for (const Port *port = ports->ports; port < ports->ports + ports->count; port++) {
        if (in_whole_words(port->tensor.size) > bundle->buffers[port->buffer].size) abort();
        touch(staging + port->staged, in_whole_words(port->tensor.size));
    }
}

static bool run_plan(Gpu *gpu, const Bundle *bundle, uint32_t number, cubepy_error *error) {
    const Plan *plan = &bundle->plans[number];
    touch_ports(bundle, &plan->inputs, gpu->upload);
    touch_ports(bundle, &plan->outputs, gpu->download);
    for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        const Kernel *kernel = &bundle->kernels[step->kernel];
        if (kernel->binding_count > MAX_BINDINGS || kernel->scalar_bytes > MAX_SCALAR_BYTES) abort();
        for (uint32_t k = 0; k < kernel->binding_count; k++) sum += bundle->buffers[step->buffers[k]].size;
        touch(step->scalars, kernel->scalar_bytes);
    }
    memcpy(gpu->download, fault, FAULT_BYTES);
    return !error->status;
}

static void close_driver(Gpu *gpu, const Bundle *bundle) { (void)gpu, (void)bundle; }

static void put_word(uint8_t *at, uint32_t word) {
    for (int k = 0; k < 4; k++) at[k] = (uint8_t)(word >> 8 * k);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const cubepy_driver driver = {sizeof(Gpu), open_driver, run_plan, close_driver};
    static uint8_t tensor[MAX_TOUCHED];
    if (size < FAULT_BYTES) return 0;
    fault = data + (size -= FAULT_BYTES);
    uint8_t *file = memcpy(malloc(size), data, size);
    if (size >= 24) {
        put_word(file + 16, (uint32_t)size);
        put_word(file + 20, 0);
        put_word(file + 12, cubepy_crc32(file + 16, size - 16));
    }
    cubepy_error error;
    cubepy_model *model = cubepy_load(file, size, &driver, &error);
    free(file); /* so that any later use of it is caught */
    if (!model == !error.status || (!model && !strlen(error.message))) abort();
    sum += (size_t)cubepy_metadata(model, "author");
    const cubepy_tensor *port;
    for (size_t plan = 0; model && plan < 4; plan++) {
        cubepy_set_batch_size(model, cubepy_batch_size(model, plan), NULL);
        for (size_t k = 0; (port = cubepy_input(model, k)); k++)
            cubepy_set_input(model, port->name, tensor, port->size, NULL);
        cubepy_run(model, &error);
        sum += strlen(error.message);
        for (size_t k = 0; (port = cubepy_output(model, k)); k++) {
            touch((const uint8_t *)port->shape, 4 * port->rank);
            cubepy_get_output(model, port->name, tensor, port->size, NULL);
        }
    }
    cubepy_free(model);
    return 0;
}
