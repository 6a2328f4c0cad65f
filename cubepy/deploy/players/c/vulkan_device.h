/* A Vulkan device, with its functions. */

#ifndef CUBEPY_VULKAN_DEVICE_H
#define CUBEPY_VULKAN_DEVICE_H

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "internal.h"

/* All are in Vulkan 1.1. */
/* clang-format off */
#define VULKAN_FUNCTIONS(X)                                                                                            \
    X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties)                               \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2)                       \
    X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceQueueFamilyProperties)                                     \
    X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(DeviceWaitIdle) X(QueueSubmit)                                \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(BindBufferMemory)                                \
    X(AllocateMemory) X(FreeMemory) X(MapMemory)                                                                       \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreateComputePipelines) X(DestroyPipeline)                          \
    X(CreatePipelineCache) X(DestroyPipelineCache) X(GetPipelineCacheData)                                             \
    X(CreateDescriptorSetLayout) X(DestroyDescriptorSetLayout) X(CreatePipelineLayout) X(DestroyPipelineLayout)        \
    X(CreateDescriptorPool) X(DestroyDescriptorPool) X(AllocateDescriptorSets) X(UpdateDescriptorSets)                 \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers)                                               \
    X(BeginCommandBuffer) X(EndCommandBuffer) X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences)           \
    X(CmdBindPipeline) X(CmdBindDescriptorSets) X(CmdPushConstants) X(CmdDispatch)                                     \
    X(CmdCopyBuffer) X(CmdFillBuffer) X(CmdPipelineBarrier)
/* clang-format on */

typedef struct {
#define DECLARE(name) PFN_vk##name name;
    VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE
    PFN_vkEnumerateInstanceExtensionProperties EnumerateInstanceExtensionProperties;
    VkInstance instance;
    VkDevice device;
    VkQueue queue;
    uint32_t family;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    VkDeviceSize heap_used[VK_MAX_MEMORY_HEAPS];
    VkDeviceSize largest_allocation;
} Vulkan;

#if defined __GNUC__ && !defined _WIN32
#pragma GCC visibility push(hidden)
#endif
/* Opens the best device that can run the bundle, and gives its name. */
bool cubepy_open_vulkan(Vulkan *vk, Bundle *bundle, char name[DEVICE_NAME_BYTES], cubepy_error *error);
void cubepy_close_vulkan(Vulkan *vk);
bool cubepy_vulkan_succeeded(VkResult result, const char *function, cubepy_error *error);
Watcher cubepy_watch_spirv;
bool cubepy_has_signed_max(const char *code, size_t size);
#if defined __GNUC__ && !defined _WIN32
#pragma GCC visibility pop
#endif

/* Whether the call worked. `vk` and `error` are the caller's. */
#define CALL(name, ...) cubepy_vulkan_succeeded(vk->name(__VA_ARGS__), "vk" #name, error)

#endif
