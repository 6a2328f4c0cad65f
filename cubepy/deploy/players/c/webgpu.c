/* The webgpu.h driver, for wgpu-native 29, which runs on Metal on iOS and macOS.

   wgpu-native ends the process if it is given invalid commands, or has nowhere to report an error. So errors go to a
   callback, and nothing is submitted once it has heard one. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"
#include "wgpu.h"

enum { MAX_QUEUED_BYTES = 16 << 20 };

typedef struct {
    WGPUBindGroupLayout group_layout;
    WGPUComputePipeline pipeline;
} Pipeline;

typedef struct {
    Gpu gpu;
    WGPUInstance instance;
    WGPUAdapter adapter;
    WGPUDevice device;
    WGPUQueue queue;
    WGPUBuffer scalars, readable, *buffers;
    Pipeline *pipelines;
    WGPUBindGroup *groups; /* for each step */
    uint8_t *piece;        /* of a buffer's data */
    bool is_answered;
    cubepy_error failure; /* the first that a callback heard */
} State;

static int length_of(WGPUStringView text) {
    return (int)(!text.data ? 0 : text.length == WGPU_STRLEN ? strlen(text.data) : text.length);
}

static void hear(State *state, cubepy_status status, const char *what, WGPUStringView message) {
    cubepy_fail(&state->failure, status, "%s: %.*s", what, length_of(message), message.data ? message.data : "");
}

static bool is_sound(const State *state, cubepy_error *error) {
    return !state->failure.status || cubepy_fail(error, state->failure.status, "%s", state->failure.message);
}

static void on_adapter(WGPURequestAdapterStatus status, WGPUAdapter adapter, WGPUStringView message, void *state,
                       void *unused) {
    (void)unused;
    if (status != WGPURequestAdapterStatus_Success) hear(state, CUBEPY_UNSUPPORTED, "WebGPU offers no GPU", message);
    ((State *)state)->adapter = adapter;
    ((State *)state)->is_answered = true;
}

static void on_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message, void *state,
                      void *unused) {
    (void)unused;
    if (status != WGPURequestDeviceStatus_Success) hear(state, CUBEPY_DEVICE_FAILED, "the GPU did not open", message);
    ((State *)state)->device = device;
    ((State *)state)->is_answered = true;
}

static void on_mapped(WGPUMapAsyncStatus status, WGPUStringView message, void *state, void *unused) {
    (void)unused;
    if (status != WGPUMapAsyncStatus_Success) hear(state, CUBEPY_DEVICE_FAILED, "the outputs were not read", message);
    ((State *)state)->is_answered = true;
}

static void on_error(const WGPUDevice *device, WGPUErrorType type, WGPUStringView message, void *state, void *unused) {
    (void)device, (void)unused;
    hear(state, type == WGPUErrorType_OutOfMemory ? CUBEPY_OUT_OF_MEMORY : CUBEPY_DEVICE_FAILED, "WebGPU failed",
         message);
}

static void on_lost(const WGPUDevice *device, WGPUDeviceLostReason reason, WGPUStringView message, void *state,
                    void *unused) {
    (void)device, (void)reason, (void)unused;
    hear(state, CUBEPY_DEVICE_FAILED, "the device was lost", message);
}

static bool await_answer(State *state, cubepy_error *error) {
    while (!state->is_answered && !state->failure.status) {
        if (state->device)
            wgpuDevicePoll(state->device, true, NULL);
        else
            wgpuInstanceProcessEvents(state->instance);
    }
    state->is_answered = false;
    return is_sound(state, error);
}

static bool is_sound_mesa(const char *driver) {
    const char *version = strstr(driver, "Mesa ");
    int major = 0, minor = 0;
    return version && sscanf(version, "Mesa %3d.%3d", &major, &minor) == 2 && major * 100 + minor >= 2602;
}

static bool find_adapter(State *state, cubepy_error *error) {
    WGPUInstanceExtras extras = {.chain.sType = (WGPUSType)WGPUSType_InstanceExtras,
                                 .backends = WGPUInstanceBackend_Primary}; /* not OpenGL */
    state->instance = wgpuCreateInstance(&(WGPUInstanceDescriptor){.nextInChain = &extras.chain});
    if (!state->instance) return cubepy_fail(error, CUBEPY_UNSUPPORTED, "WebGPU did not start");
    wgpuInstanceRequestAdapter(
        state->instance, &(WGPURequestAdapterOptions){.powerPreference = WGPUPowerPreference_HighPerformance},
        (WGPURequestAdapterCallbackInfo){NULL, WGPUCallbackMode_AllowProcessEvents, on_adapter, state, NULL});
    if (!await_answer(state, error)) return false;
    WGPUAdapterInfo info = {0};
    char driver[DEVICE_NAME_BYTES] = "";
    if (wgpuAdapterGetInfo(state->adapter, &info) == WGPUStatus_Success) {
        snprintf(state->gpu.name, DEVICE_NAME_BYTES, "%.*s", length_of(info.device), info.device.data);
        snprintf(driver, sizeof driver, "%.*s", length_of(info.description), info.description.data);
        state->gpu.is_discrete = info.adapterType == WGPUAdapterType_DiscreteGPU;
        wgpuAdapterInfoFreeMembers(info);
    }
    if (strstr(state->gpu.name, "llvmpipe") && !is_sound_mesa(driver))
        return cubepy_fail(error, CUBEPY_UNSUPPORTED,
                           "this software driver may cut long loops short. Upgrade Mesa to 26.2, or use the Vulkan driver.");
    return true;
}

static bool open_device(State *state, const Bundle *bundle, cubepy_error *error) {
    const WGPUFeatureName by_bit[] = {WGPUFeatureName_ShaderF16, (WGPUFeatureName)WGPUNativeFeature_Subgroup};
    WGPUFeatureName features[2];
    WGPULimits own = {0};
    wgpuAdapterGetLimits(state->adapter, &own);
    WGPUDeviceDescriptor descriptor = {
        .requiredFeatures = features,
        .requiredLimits = &own,
        .deviceLostCallbackInfo = {NULL, WGPUCallbackMode_AllowProcessEvents, on_lost, state, NULL},
        .uncapturedErrorCallbackInfo = {NULL, on_error, state, NULL},
    };
    uint32_t units = lesser(own.maxComputeInvocationsPerWorkgroup, own.maxComputeWorkgroupSizeX);
    uint64_t bound = own.maxStorageBufferBindingSize;
    Limits limits = {0, units, own.maxComputeWorkgroupStorageSize, own.maxStorageBuffersPerShaderStage,
                     bound < own.maxBufferSize ? bound : own.maxBufferSize};
    for (uint32_t bit = 0; bit < 2; bit++)
        if (wgpuAdapterHasFeature(state->adapter, by_bit[bit])) {
            features[descriptor.requiredFeatureCount++] = by_bit[bit];
            limits.features |= 1u << bit;
        }
    if (!cubepy_fits(bundle, &limits, state->gpu.name, error)) return false;
    wgpuAdapterRequestDevice(
        state->adapter, &descriptor,
        (WGPURequestDeviceCallbackInfo){NULL, WGPUCallbackMode_AllowProcessEvents, on_device, state, NULL});
    if (!await_answer(state, error)) return false;
    state->queue = wgpuDeviceGetQueue(state->device);
    return true;
}

static WGPUBuffer create_buffer(State *state, uint64_t size, WGPUBufferUsage usage) {
    return wgpuDeviceCreateBuffer(state->device,
                                  &(WGPUBufferDescriptor){.usage = usage | WGPUBufferUsage_CopyDst, .size = size});
}

static bool create_buffers(State *state, const Bundle *bundle, cubepy_error *error) {
    state->scalars = create_buffer(state, (uint64_t)ALIGNMENT * (bundle->step_count + 1), WGPUBufferUsage_Uniform);
    state->readable = create_buffer(state, bundle->download_bytes, WGPUBufferUsage_MapRead);
    for (uint32_t k = 0; k < bundle->buffer_count && !state->failure.status; k++)
        state->buffers[k] =
            create_buffer(state, bundle->buffers[k].size, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc);
    return is_sound(state, error);
}

static void submit(State *state, WGPUCommandEncoder encoder) {
    WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder, NULL);
    if (!state->failure.status) wgpuQueueSubmit(state->queue, 1, &commands);
    wgpuCommandBufferRelease(commands);
    wgpuCommandEncoderRelease(encoder);
}

/* The queue holds a copy of each write until it has been submitted and carried out. */
static void drain(State *state) {
    submit(state, wgpuDeviceCreateCommandEncoder(state->device, NULL));
    if (!state->failure.status) wgpuDevicePoll(state->device, true, NULL);
}

static bool fill_buffers(Gpu *gpu, const Bundle *bundle, Filling filling, cubepy_error *error) {
    State *state = (State *)gpu;
    WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(state->device, NULL);
    for (uint32_t k = 0; filling == RESETTING && k < bundle->buffer_count; k++) /* new buffers hold zeros */
        if (is_filled(&bundle->buffers[k], filling))
            wgpuCommandEncoderClearBuffer(encoder, state->buffers[k], 0, bundle->buffers[k].size);
    submit(state, encoder);
    for (uint32_t k = 0, queued = 0; k < bundle->buffer_count; k++) {
        const Buffer *buffer = &bundle->buffers[k];
        for (uint32_t done = 0, size; is_filled(buffer, filling) && done < buffer->start.size; done += size) {
            size = lesser(buffer->start.size - done, PIECE_BYTES);
            if (!is_sound(state, error) || !cubepy_read_data(bundle, buffer, done, state->piece, size, error))
                return false;
            wgpuQueueWriteBuffer(state->queue, state->buffers[k], done, state->piece, size);
            if ((queued += size) < MAX_QUEUED_BYTES) continue;
            drain(state);
            queued = 0;
        }
    }
    drain(state);
    return is_sound(state, error);
}

/* Standard WGSL declares its use of planes, and wgpu refuses the declaration. */
static void blank_declaration_of_planes(char *code) {
    static const char declaration[] = "enable subgroups;\ndiagnostic(off, subgroup_uniformity);";
    char *found = strstr(code, declaration);
    if (found) memset(found, ' ', sizeof declaration - 1);
}

static bool compile(State *state, const Bundle *bundle, const Kernel *kernel, Pipeline *pipeline, cubepy_error *error) {
    char *code = cubepy_code(bundle, kernel, WGSL, error);
    if (!code) return false;
    blank_declaration_of_planes(code);
    WGPUShaderSourceWGSL source = {{NULL, WGPUSType_ShaderSourceWGSL}, {code, WGPU_STRLEN}};
    WGPUShaderModule module =
        wgpuDeviceCreateShaderModule(state->device, &(WGPUShaderModuleDescriptor){.nextInChain = &source.chain});
    free(code);

    WGPUBindGroupLayoutEntry entries[MAX_BINDINGS + 1];
    for (uint32_t k = 0; k <= kernel->binding_count; k++) {
        entries[k] = (WGPUBindGroupLayoutEntry){.binding = k, .visibility = WGPUShaderStage_Compute};
        entries[k].buffer.type = k == kernel->binding_count ? WGPUBufferBindingType_Uniform
                                 : kernel->written >> k & 1 ? WGPUBufferBindingType_Storage
                                                            : WGPUBufferBindingType_ReadOnlyStorage;
    }
    pipeline->group_layout = wgpuDeviceCreateBindGroupLayout(
        state->device, &(WGPUBindGroupLayoutDescriptor){.entryCount = kernel->binding_count + 1, .entries = entries});
    WGPUPipelineLayout layout = wgpuDeviceCreatePipelineLayout(
        state->device,
        &(WGPUPipelineLayoutDescriptor){.bindGroupLayoutCount = 1, .bindGroupLayouts = &pipeline->group_layout});
    WGPUComputePipelineDescriptor descriptor = {
        .layout = layout, .compute = {.module = module, .entryPoint = {kernel->codes[WGSL].entry_point, WGPU_STRLEN}}};
    if (!state->failure.status) pipeline->pipeline = wgpuDeviceCreateComputePipeline(state->device, &descriptor);
    wgpuPipelineLayoutRelease(layout);
    wgpuShaderModuleRelease(module);
    return !state->failure.status || cubepy_fail(error, state->failure.status, "kernel `%s` did not compile: %s",
                                                 kernel->name, state->failure.message);
}

/* The step's scalars get their own slot of one uniform buffer. */
static void bind_step(State *state, const Kernel *kernel, const Step *step) {
    WGPUBindGroupEntry entries[MAX_BINDINGS + 1];
    uint32_t count = kernel->binding_count;
    uint64_t offset = (uint64_t)ALIGNMENT * step->number;
    for (uint32_t k = 0; k < count; k++)
        entries[k] =
            (WGPUBindGroupEntry){.binding = k, .buffer = state->buffers[step->buffers[k]], .size = WGPU_WHOLE_SIZE};
    entries[count] =
        (WGPUBindGroupEntry){.binding = count, .buffer = state->scalars, .offset = offset, .size = ALIGNMENT};
    if (kernel->scalar_bytes)
        wgpuQueueWriteBuffer(state->queue, state->scalars, offset, step->scalars, kernel->scalar_bytes);
    WGPUBindGroupDescriptor descriptor = {
        .layout = state->pipelines[step->kernel].group_layout, .entryCount = count + 1, .entries = entries};
    state->groups[step->number] = wgpuDeviceCreateBindGroup(state->device, &descriptor);
}

static bool open_driver(Gpu *gpu, Bundle *bundle, cubepy_error *error) {
    State *state = (State *)gpu;
    gpu->upload = cubepy_allocate(bundle, bundle->upload_bytes, 1, error);
    gpu->download = cubepy_allocate(bundle, bundle->download_bytes, 1, error);
    state->buffers = cubepy_allocate(bundle, bundle->buffer_count, sizeof *state->buffers, error);
    state->pipelines = cubepy_allocate(bundle, bundle->kernel_count, sizeof *state->pipelines, error);
    state->groups = cubepy_allocate(bundle, bundle->step_count, sizeof *state->groups, error);
    state->piece = cubepy_allocate(bundle, PIECE_BYTES, 1, error);
    if (error->status || !find_adapter(state, error) || !open_device(state, bundle, error) ||
        !create_buffers(state, bundle, error))
        return false;
    for (uint32_t k = 0; k < bundle->kernel_count; k++)
        if (!compile(state, bundle, &bundle->kernels[k], &state->pipelines[k], error)) return false;
    for (const Plan *plan = bundle->plans; plan; plan = plan->next)
        for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++)
            bind_step(state, &bundle->kernels[step->kernel], step);
    return is_sound(state, error);
}

/* One submission, from `step` on. Returns where the next one starts, or NULL after the last. */
static const Step *encode(State *state, WGPUCommandEncoder encoder, const Plan *plan, const Step *step) {
    if (step == plan->steps) wgpuCommandEncoderClearBuffer(encoder, state->buffers[FAULT_BUFFER], 0, FAULT_BYTES);
    WGPUComputePassEncoder pass = wgpuCommandEncoderBeginComputePass(encoder, NULL);
    for (const Step *end = cubepy_submission_end(&state->gpu, plan, step); step < end; step++) {
        if (!step->rows) continue;
        wgpuComputePassEncoderSetPipeline(pass, state->pipelines[step->kernel].pipeline);
        wgpuComputePassEncoderSetBindGroup(pass, 0, state->groups[step->number], 0, NULL);
        wgpuComputePassEncoderDispatchWorkgroups(pass, step->columns, step->rows, 1);
    }
    wgpuComputePassEncoderEnd(pass);
    wgpuComputePassEncoderRelease(pass);
    if (step < plan->steps + plan->step_count) return step;
    for (const Copy *copy = plan->downloads; copy <= plan->downloads + plan->outputs.count; copy++)
        if (copy->size)
            wgpuCommandEncoderCopyBufferToBuffer(encoder, state->buffers[copy->buffer], 0, state->readable,
                                                 copy->staged, copy->size);
    return NULL;
}

/* WebGPU cannot submit commands twice, so each run encodes them again. */
static bool run_plan(Gpu *gpu, const Bundle *bundle, Plan *plan, cubepy_error *error) {
    (void)bundle;
    State *state = (State *)gpu;
    for (const Copy *copy = plan->uploads; copy <= plan->uploads + plan->inputs.count; copy++)
        if (copy->size)
            wgpuQueueWriteBuffer(state->queue, state->buffers[copy->buffer], 0, gpu->upload + copy->staged, copy->size);
    for (const Step *step = plan->steps; step;) {
        WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(state->device, NULL);
        step = encode(state, encoder, plan, step);
        submit(state, encoder);
    }
    if (!is_sound(state, error)) return false;

    size_t size = 0;
    for (uint32_t k = 0; k <= plan->outputs.count; k++) size += plan->downloads[k].size;
    wgpuBufferMapAsync(state->readable, WGPUMapMode_Read, 0, size,
                       (WGPUBufferMapCallbackInfo){NULL, WGPUCallbackMode_AllowProcessEvents, on_mapped, state, NULL});
    if (!await_answer(state, error)) return false;
    const void *mapped = wgpuBufferGetConstMappedRange(state->readable, 0, size);
    if (mapped) memcpy(gpu->download, mapped, size);
    wgpuBufferUnmap(state->readable);
    return mapped || cubepy_fail(error, CUBEPY_DEVICE_FAILED, "the outputs were not read");
}

#define RELEASE(Kind, object) ((object) ? wgpu##Kind##Release(object) : (void)0)

static void close_driver(Gpu *gpu, const Bundle *bundle) {
    State *state = (State *)gpu;
    if (state->device) {
        for (size_t k = 0; k < bundle->step_count; k++) RELEASE(BindGroup, state->groups[k]);
        for (uint32_t k = 0; k < bundle->kernel_count; k++) {
            RELEASE(ComputePipeline, state->pipelines[k].pipeline);
            RELEASE(BindGroupLayout, state->pipelines[k].group_layout);
        }
        for (uint32_t k = 0; k < bundle->buffer_count; k++) RELEASE(Buffer, state->buffers[k]);
    }
    RELEASE(Buffer, state->scalars);
    RELEASE(Buffer, state->readable);
    RELEASE(Queue, state->queue);
    RELEASE(Device, state->device);
    RELEASE(Adapter, state->adapter);
    RELEASE(Instance, state->instance);
}

const cubepy_driver *cubepy_webgpu(void) {
    static const cubepy_driver driver = {sizeof(State), open_driver, fill_buffers, run_plan, close_driver};
    return &driver;
}
