/* The Vulkan driver. A plan is recorded from upload to download, and again only when its sizes change. */

#include <stdlib.h>
#include <string.h>

#include "vulkan_device.h"

enum { BLOCK_BYTES = 128 << 20, WEIGHT_STAGING_BYTES = 4 << 20, MAX_KEPT_SUBMISSIONS = 16 };
enum { ORDINARY_MEMORY = 0xF }; /* the flags that need no feature: device-local, host-visible, coherent and cached */

/* An allocation, and a buffer over all of it. */
typedef struct {
    VkBuffer buffer;
    VkDeviceMemory memory;
} Block;

/* Where one of the bundle's buffers lies, and how many barriers came before its last read and its last write. */
typedef struct {
    VkDescriptorBufferInfo range;
    size_t read_at, written_at;
} Place;

typedef struct {
    VkDescriptorSetLayout set_layout;
    VkPipelineLayout layout;
    VkPipeline pipeline;
} Pipeline;

/* A plan's commands, as one buffer for each submission. A run that has more records them in turn, each time. */
typedef VkCommandBuffer Recording[MAX_KEPT_SUBMISSIONS];

/* What comes before the driver's own data in a cache. Some drivers crash on data that is not theirs, or is damaged. */
typedef struct {
    uint32_t checksum, vendor, device, driver_version;
    uint8_t uuid[VK_UUID_SIZE];
} CacheHeader;

typedef struct {
    Gpu gpu;
    Vulkan vk;
    Block upload, download, staging, *blocks;
    uint8_t *staged; /* the memory of `staging`, through which buffers are filled */
    uint32_t block_count;
    Place *places;
    Pipeline *pipelines;
    VkDescriptorPool descriptors;
    VkDescriptorSet *sets; /* for each step */
    VkCommandPool command_pool;
    VkCommandBuffer filling;
    Recording *plans;
    VkFence fence;
    size_t barriers;
} State;

/* Vulkan leaves a handle undefined when its creation fails, and closing must not see that. */
#define CREATE(handle, name, ...) (CALL(name, vk->device, __VA_ARGS__, NULL, &(handle)) || ((handle) = 0, false))

static bool has_no_room(VkDeviceSize size, cubepy_error *error) {
    return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the device has no room for a block of %llu bytes",
                       (unsigned long long)size);
}

/* Takes memory that has all of `wanted`, or else all of `needed`. A full heap comes last: some drivers go on giving
   from one, and then page. */
static bool create_block(Vulkan *vk, Block *block, VkDeviceSize size, VkMemoryPropertyFlags wanted,
                         VkMemoryPropertyFlags needed, cubepy_error *error) {
    VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                               .size = size ? size : 4,
                               .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                        VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    if (size > vk->largest_allocation) return has_no_room(size, error);
    if (!CREATE(block->buffer, CreateBuffer, &info)) return false;
    VkMemoryRequirements needs;
    vk->GetBufferMemoryRequirements(vk->device, block->buffer, &needs);
    for (uint32_t k = 0, types = vk->memory.memoryTypeCount; k < 3 * types; k++) {
        uint32_t type = k % types, flags = k < types ? wanted : needed, heap = vk->memory.memoryTypes[type].heapIndex;
        if (!(needs.memoryTypeBits >> type & 1) ||
            (vk->memory.memoryTypes[type].propertyFlags & (flags | ~(uint32_t)ORDINARY_MEMORY)) != flags ||
            needs.size + (k < 2 * types ? vk->heap_used[heap] : 0) > vk->memory.memoryHeaps[heap].size)
            continue;
        VkMemoryAllocateInfo allocation = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, NULL, needs.size, type};
        VkDeviceMemory memory;
        VkResult result = vk->AllocateMemory(vk->device, &allocation, NULL, &memory);
        if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) continue;
        if (!cubepy_vulkan_succeeded(result, "vkAllocateMemory", error)) return false;
        vk->heap_used[heap] += needs.size;
        return CALL(BindBufferMemory, vk->device, block->buffer, block->memory = memory, 0);
    }
    return has_no_room(size, error); /* each kind that is needed exists on every device */
}

static uint8_t *create_staging(Vulkan *vk, Block *block, size_t size, bool is_read, cubepy_error *error) {
    VkMemoryPropertyFlags needed = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkMemoryPropertyFlags wanted = needed | (is_read ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : 0);
    void *mapped;
    bool is_mapped = create_block(vk, block, size, wanted, needed, error) &&
                     CALL(MapMemory, vk->device, block->memory, 0, VK_WHOLE_SIZE, 0, &mapped);
    return is_mapped ? mapped : NULL;
}

static void destroy_block(const Vulkan *vk, Block *block) {
    vk->DestroyBuffer(vk->device, block->buffer, NULL);
    vk->FreeMemory(vk->device, block->memory, NULL);
    *block = (Block){0, 0};
}

/* Buffers share a few blocks, since a device may allow only 4,096 allocations. */
static bool place_buffers(State *state, const Bundle *bundle, cubepy_error *error) {
    for (uint32_t first = 0, end = 0; first < bundle->buffer_count; first = end) {
        VkDeviceSize size = 0;
        do {
            state->places[end].range = (VkDescriptorBufferInfo){0, size, bundle->buffers[end].size};
            size += bundle->buffers[end++].size;
        } while (end < bundle->buffer_count && size + bundle->buffers[end].size <= BLOCK_BYTES);
        Block *block = &state->blocks[state->block_count++];
        if (!create_block(&state->vk, block, size, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0, error)) return false;
        for (uint32_t k = first; k < end; k++) state->places[k].range.buffer = block->buffer;
    }
    return true;
}

/* One side of a barrier. */
typedef struct {
    VkPipelineStageFlags stages;
    VkAccessFlags reads, writes;
} Work;

static const Work KERNELS = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_READ_BIT,
                             VK_ACCESS_SHADER_WRITE_BIT};
static const Work COMMANDS = {VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
                              VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT,
                              VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT};
static const Work HOST = {VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT, 0};

static void barrier(State *state, VkCommandBuffer commands, Work before, Work after) {
    VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, before.writes, after.reads | after.writes};
    state->vk.CmdPipelineBarrier(commands, before.stages, after.stages, 0, 1, &memory, 0, NULL, 0, NULL);
    state->barriers++;
}

static void separate(State *state, VkCommandBuffer commands) { barrier(state, commands, COMMANDS, COMMANDS); }

static bool allocate_commands(State *state, VkCommandBuffer *commands, uint32_t count, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    VkCommandBufferAllocateInfo allocation = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, state->command_pool,
                                              VK_COMMAND_BUFFER_LEVEL_PRIMARY, count};
    return CALL(AllocateCommandBuffers, vk->device, &allocation, commands);
}

/* Drops what `commands` held. The new ones come after all earlier ones. */
static bool begin(State *state, VkCommandBuffer commands, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    if (!CALL(BeginCommandBuffer, commands, &info)) return false;
    separate(state, commands);
    return true;
}

static bool execute(State *state, VkCommandBuffer commands, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
    return CALL(ResetFences, vk->device, 1, &state->fence) && CALL(QueueSubmit, vk->queue, 1, &info, state->fence) &&
           CALL(WaitForFences, vk->device, 1, &state->fence, VK_TRUE, UINT64_MAX);
}

static bool finish(State *state, VkCommandBuffer commands, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    return CALL(EndCommandBuffer, commands) && execute(state, commands, error);
}

/* In pieces, so that loading needs little more memory than running. */
static bool fill_buffers(Gpu *gpu, const Bundle *bundle, Filling filling, cubepy_error *error) {
    State *state = (State *)gpu;
    const Vulkan *vk = &state->vk;
    VkCommandBuffer commands = state->filling;
    if (!begin(state, commands, error)) return false;
    for (uint32_t k = 0, staged = 0; k < bundle->buffer_count; k++) {
        const Buffer *buffer = &bundle->buffers[k];
        const VkDescriptorBufferInfo *range = &state->places[k].range;
        uint32_t end = buffer->start.size;
        if (!is_filled(buffer, filling)) continue;
        if (filling != SEEDING && end < buffer->size)
            vk->CmdFillBuffer(commands, range->buffer, range->offset + end, buffer->size - end, 0);
        for (uint32_t done = 0, size; done < end; done += size, staged += size) {
            if (staged == WEIGHT_STAGING_BYTES) {
                if (!finish(state, commands, error) || !begin(state, commands, error)) return false;
                staged = 0;
            }
            size = lesser(end - done, WEIGHT_STAGING_BYTES - staged);
            if (!cubepy_read_data(bundle, buffer, done, state->staged + staged, size, error)) return false;
            vk->CmdCopyBuffer(commands, state->staging.buffer, range->buffer, 1,
                              &(VkBufferCopy){staged, range->offset + done, size});
        }
    }
    if (!finish(state, commands, error)) return false;
    if (!bundle->has_state && !bundle->random_state) destroy_block(vk, &state->staging);
    return true;
}

static bool create_layouts(const Vulkan *vk, const Kernel *kernel, Pipeline *pipeline, cubepy_error *error) {
    VkDescriptorSetLayoutBinding bindings[MAX_BINDINGS];
    for (uint32_t k = 0; k < kernel->binding_count; k++)
        bindings[k] =
            (VkDescriptorSetLayoutBinding){k, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    VkDescriptorSetLayoutCreateInfo set = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                           .bindingCount = kernel->binding_count,
                                           .pBindings = bindings};
    VkPushConstantRange scalars = {VK_SHADER_STAGE_COMPUTE_BIT, 0, MAX_SCALAR_BYTES};
    VkPipelineLayoutCreateInfo layout = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                         .setLayoutCount = 1,
                                         .pSetLayouts = &pipeline->set_layout,
                                         .pushConstantRangeCount = 1,
                                         .pPushConstantRanges = &scalars};
    return CREATE(pipeline->set_layout, CreateDescriptorSetLayout, &set) &&
           CREATE(pipeline->layout, CreatePipelineLayout, &layout);
}

static bool create_pipeline(const Vulkan *vk, const Kernel *kernel, const void *code, VkPipelineCache cache,
                            Pipeline *pipeline, cubepy_error *error) {
    VkShaderModuleCreateInfo source = {
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = kernel->codes[SPIRV].size, .pCode = code};
    VkComputePipelineCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                  .pName = kernel->codes[SPIRV].entry_point},
                                        .layout = pipeline->layout};
    bool is_created = CREATE(info.stage.module, CreateShaderModule, &source) &&
                      CREATE(pipeline->pipeline, CreateComputePipelines, cache, 1, &info);
    vk->DestroyShaderModule(vk->device, info.stage.module, NULL);
    return is_created;
}

static bool compile(const Vulkan *vk, const Bundle *bundle, const Kernel *kernel, VkPipelineCache cache,
                    Pipeline *pipeline, cubepy_error *error) {
    char *code = create_layouts(vk, kernel, pipeline, error) ? cubepy_code(bundle, kernel, SPIRV, error) : NULL;
    if (!code) return false;
    cubepy_error cause = {CUBEPY_OK, ""};
    bool is_compiled = create_pipeline(vk, kernel, code, cache, pipeline, &cause);
    free(code);
    return is_compiled ||
           cubepy_fail(error, cause.status, "kernel `%s` did not compile: %s", kernel->name, cause.message);
}

static CacheHeader header_for(const Vulkan *vk, const uint8_t *data, size_t size) {
    const VkPhysicalDeviceProperties *own = &vk->properties;
    CacheHeader header = {cubepy_crc32(0, data, size), own->vendorID, own->deviceID, own->driverVersion, {0}};
    memcpy(header.uuid, own->pipelineCacheUUID, VK_UUID_SIZE);
    return header;
}

static bool open_cache(const Vulkan *vk, Blob old, VkPipelineCache *cache, cubepy_error *error) {
    VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};
    uint8_t *data = NULL; /* a copy, which is aligned */
    if (old.size > sizeof(CacheHeader)) {
        size_t size = old.size - sizeof(CacheHeader);
        CacheHeader header = header_for(vk, old.data + sizeof header, size);
        if (!memcmp(old.data, &header, sizeof header) && (data = calloc(size, 1))) {
            info.pInitialData = memcpy(data, old.data + sizeof header, size);
            info.initialDataSize = size;
        }
    }
    bool is_open = CREATE(*cache, CreatePipelineCache, &info);
    free(data);
    return is_open;
}

static bool keep_cache(State *state, Bundle *bundle, VkPipelineCache cache, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    size_t size;
    if (!CALL(GetPipelineCacheData, vk->device, cache, &size, NULL)) return false;
    uint8_t *kept = cubepy_allocate(bundle, sizeof(CacheHeader) + size, 1, error);
    if (!kept || !CALL(GetPipelineCacheData, vk->device, cache, &size, kept + sizeof(CacheHeader))) return false;
    CacheHeader header = header_for(vk, kept + sizeof header, size);
    state->gpu.cache = (Blob){memcpy(kept, &header, sizeof header), (uint32_t)(sizeof header + size)};
    return true;
}

static bool compile_all(State *state, Bundle *bundle, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    VkPipelineCache cache = VK_NULL_HANDLE;
    bool is_done = !state->gpu.old_cache || open_cache(vk, *state->gpu.old_cache, &cache, error);
    for (uint32_t k = 0; is_done && k < bundle->kernel_count; k++)
        is_done = compile(vk, bundle, &bundle->kernels[k], cache, &state->pipelines[k], error);
    is_done = is_done && (!cache || keep_cache(state, bundle, cache, error));
    vk->DestroyPipelineCache(vk->device, cache, NULL);
    return is_done;
}

/* A step gets a barrier only if it touches what was written since the last one, or writes what was read. */
static void order(State *state, VkCommandBuffer commands, const Kernel *kernel, const Step *step) {
    for (uint32_t k = 0; k < kernel->binding_count; k++) {
        const Place *place = &state->places[step->buffers[k]];
        if (place->written_at == state->barriers || (kernel->written >> k & 1 && place->read_at == state->barriers))
            barrier(state, commands, KERNELS, KERNELS);
    }
    for (uint32_t k = 0; k < kernel->binding_count; k++) {
        Place *place = &state->places[step->buffers[k]];
        *(kernel->written >> k & 1 ? &place->written_at : &place->read_at) = state->barriers;
    }
}

static bool bind_step(State *state, const Kernel *kernel, const Step *step, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    VkDescriptorSetAllocateInfo allocation = {VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, NULL, state->descriptors,
                                              1, &state->pipelines[step->kernel].set_layout};
    VkWriteDescriptorSet write = {.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                  .descriptorCount = 1,
                                  .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER};
    if (!CALL(AllocateDescriptorSets, vk->device, &allocation, &write.dstSet)) return false;
    for (; write.dstBinding < kernel->binding_count; write.dstBinding++) {
        write.pBufferInfo = &state->places[step->buffers[write.dstBinding]].range;
        vk->UpdateDescriptorSets(vk->device, 1, &write, 0, NULL);
    }
    state->sets[step->number] = write.dstSet;
    return true;
}

static void record_step(State *state, VkCommandBuffer commands, const Kernel *kernel, const Step *step) {
    const Vulkan *vk = &state->vk;
    const Pipeline *pipeline = &state->pipelines[step->kernel];
    order(state, commands, kernel, step);
    vk->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->pipeline);
    vk->CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->layout, 0, 1,
                              &state->sets[step->number], 0, NULL);
    if (kernel->scalar_bytes)
        vk->CmdPushConstants(commands, pipeline->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, kernel->scalar_bytes,
                             step->scalars);
    vk->CmdDispatch(commands, step->columns, step->rows, 1);
}

static void record_uploads(State *state, VkCommandBuffer commands, const Plan *plan) {
    const VkDescriptorBufferInfo *faults = &state->places[FAULT_BUFFER].range;
    state->vk.CmdFillBuffer(commands, faults->buffer, faults->offset, FAULT_BYTES, 0);
    for (const Copy *copy = plan->uploads; copy <= plan->uploads + plan->inputs.count; copy++) {
        const VkDescriptorBufferInfo *range = &state->places[copy->buffer].range;
        if (copy->size)
            state->vk.CmdCopyBuffer(commands, state->upload.buffer, range->buffer, 1,
                                    &(VkBufferCopy){copy->staged, range->offset, copy->size});
    }
    separate(state, commands);
}

static void record_downloads(State *state, VkCommandBuffer commands, const Plan *plan) {
    separate(state, commands);
    for (const Copy *copy = plan->downloads; copy <= plan->downloads + plan->outputs.count; copy++) {
        const VkDescriptorBufferInfo *range = &state->places[copy->buffer].range;
        if (copy->size)
            state->vk.CmdCopyBuffer(commands, range->buffer, state->download.buffer, 1,
                                    &(VkBufferCopy){range->offset, copy->staged, copy->size});
    }
    barrier(state, commands, COMMANDS, HOST);
}

static bool record_and_run(State *state, const Bundle *bundle, Plan *plan, cubepy_error *error) {
    const Step *step = plan->steps, *last = plan->steps + plan->step_count;
    uint32_t count = 0;
    do {
        VkCommandBuffer commands = state->plans[plan->number][count % MAX_KEPT_SUBMISSIONS];
        if (!begin(state, commands, error)) return false;
        if (!count++) record_uploads(state, commands, plan);
        for (const Step *end = cubepy_submission_end(&state->gpu, plan, step); step < end; step++)
            if (step->rows) record_step(state, commands, &bundle->kernels[step->kernel], step);
        if (step == last) record_downloads(state, commands, plan);
        if (!finish(state, commands, error)) return false;
    } while (step < last);
    plan->recorded = count <= MAX_KEPT_SUBMISSIONS ? count : 0;
    return true;
}

static bool create_pools(State *state, const Bundle *bundle, cubepy_error *error) {
    const Vulkan *vk = &state->vk;
    VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1}; /* a pool may not be empty */
    for (const Plan *plan = bundle->plans; plan; plan = plan->next)
        for (uint32_t k = 0; k < plan->step_count; k++)
            size.descriptorCount += bundle->kernels[plan->steps[k].kernel].binding_count;
    VkDescriptorPoolCreateInfo descriptors = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                              .maxSets = (uint32_t)bundle->step_count + 1,
                                              .poolSizeCount = 1,
                                              .pPoolSizes = &size};
    VkCommandPoolCreateInfo commands = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                        VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, vk->family};
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    return CREATE(state->descriptors, CreateDescriptorPool, &descriptors) &&
           CREATE(state->command_pool, CreateCommandPool, &commands) && CREATE(state->fence, CreateFence, &fence);
}

static bool open_driver(Gpu *gpu, Bundle *bundle, cubepy_error *error) {
    State *state = (State *)gpu;
    Vulkan *vk = &state->vk;
    state->blocks = cubepy_allocate(bundle, bundle->buffer_count, sizeof *state->blocks, error);
    state->places = cubepy_allocate(bundle, bundle->buffer_count, sizeof *state->places, error);
    state->pipelines = cubepy_allocate(bundle, bundle->kernel_count, sizeof *state->pipelines, error);
    state->plans = cubepy_allocate(bundle, bundle->plan_count, sizeof *state->plans, error);
    state->sets = cubepy_allocate(bundle, bundle->step_count, sizeof *state->sets, error);
    if (error->status || !cubepy_open_vulkan(vk, bundle, gpu->name, error) || !create_pools(state, bundle, error) ||
        !(gpu->upload = create_staging(vk, &state->upload, bundle->upload_bytes, false, error)) ||
        !(gpu->download = create_staging(vk, &state->download, bundle->download_bytes, true, error)) ||
        !(state->staged = create_staging(vk, &state->staging, WEIGHT_STAGING_BYTES, false, error)) ||
        !place_buffers(state, bundle, error) || !allocate_commands(state, &state->filling, 1, error) ||
        !compile_all(state, bundle, error))
        return false;
    gpu->is_discrete = vk->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    for (const Plan *plan = bundle->plans; plan; plan = plan->next) {
        uint32_t submissions = lesser(plan->step_count + 1, MAX_KEPT_SUBMISSIONS);
        if (!allocate_commands(state, state->plans[plan->number], submissions, error)) return false;
        for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++)
            if (!bind_step(state, &bundle->kernels[step->kernel], step, error)) return false;
    }
    return true;
}

static bool run_plan(Gpu *gpu, const Bundle *bundle, Plan *plan, cubepy_error *error) {
    State *state = (State *)gpu;
    if (!plan->recorded) return record_and_run(state, bundle, plan, error);
    for (uint32_t k = 0; k < plan->recorded; k++)
        if (!execute(state, state->plans[plan->number][k], error)) return false;
    return true;
}

static void close_driver(Gpu *gpu, const Bundle *bundle) {
    State *state = (State *)gpu;
    Vulkan *vk = &state->vk;
    if (vk->device) {
        vk->DeviceWaitIdle(vk->device);
        vk->DestroyFence(vk->device, state->fence, NULL);
        vk->DestroyCommandPool(vk->device, state->command_pool, NULL);
        vk->DestroyDescriptorPool(vk->device, state->descriptors, NULL);
        for (const Pipeline *each = state->pipelines; each < state->pipelines + bundle->kernel_count; each++) {
            vk->DestroyPipeline(vk->device, each->pipeline, NULL);
            vk->DestroyPipelineLayout(vk->device, each->layout, NULL);
            vk->DestroyDescriptorSetLayout(vk->device, each->set_layout, NULL);
        }
        for (uint32_t k = 0; k < state->block_count; k++) destroy_block(vk, &state->blocks[k]);
        destroy_block(vk, &state->upload);
        destroy_block(vk, &state->download);
        destroy_block(vk, &state->staging);
    }
    cubepy_close_vulkan(vk);
}

const cubepy_driver *cubepy_vulkan(void) {
    static const cubepy_driver driver = {sizeof(State), open_driver, fill_buffers, run_plan, close_driver};
    return &driver;
}
