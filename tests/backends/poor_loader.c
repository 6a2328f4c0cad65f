/* Stands before Vulkan's loader, and makes its devices look like a portability driver's, with the limits that the
   environment names. It holds callers to the rules of such a driver, which no driver on Linux does.

   These variables change more:
   localHeapSize  The only device-local heap has that size, and host memory is another heap.
   localRoom      That heap refuses to hold more than this. Without it, the heap never refuses.
   deviceType     A VkPhysicalDeviceType.
   computeFamily  There is a second family of queues, without graphics.
   twinDriver     The device is listed once before as "twin", at PCI address 1:3b:2.3, with that VkDriverId.
   eventLog       A file that gets a line for each queue family, allocation, pipeline cache and submission. */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

static const char SUBSET[] = "VK_KHR_portability_subset";
static PFN_vkGetInstanceProcAddr find;
static VkInstance instance;
static int shows_devices;

#define REAL(name) ((PFN_vk##name)find(instance, "vk" #name))
#define LOWER(owner, limit) (getenv(#limit) ? (void)((owner)->limit = strtoul(getenv(#limit), NULL, 10)) : (void)0)

#define IS_TWIN(device) ((uintptr_t)(device) & 1)
#define PLAIN(device) ((VkPhysicalDevice)((uintptr_t)(device) & ~(uintptr_t)1))

static void log_event(const char *event, unsigned long number) {
    FILE *file = getenv("eventLog") ? fopen(getenv("eventLog"), "a") : NULL;
    if (!file) return;
    fprintf(file, "%s %lu\n", event, number);
    fclose(file);
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *host, VkInstance *made) {
    shows_devices = info->flags & VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    VkResult result = ((PFN_vkCreateInstance)find(NULL, "vkCreateInstance"))(info, host, made);
    instance = *made;
    return result;
}

static VkResult EnumeratePhysicalDevices(VkInstance owner, uint32_t *count, VkPhysicalDevice *devices) {
    if (shows_devices && getenv("twinDriver")) {
        *count = 1;
        if (devices) REAL(EnumeratePhysicalDevices)(owner, count, devices + 1);
        if (devices) devices[0] = (VkPhysicalDevice)((uintptr_t)devices[1] | 1);
        *count = 2;
        return VK_SUCCESS;
    }
    if (shows_devices) return REAL(EnumeratePhysicalDevices)(owner, count, devices);
    *count = 0;
    return VK_SUCCESS;
}

static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice device, const char *layer, uint32_t *count,
                                                   VkExtensionProperties *extensions) {
    VkResult result = REAL(EnumerateDeviceExtensionProperties)(PLAIN(device), layer, count, extensions);
    if (extensions) strcpy(extensions[*count].extensionName, SUBSET);
    ++*count;
    if (extensions && IS_TWIN(device)) strcpy(extensions[*count].extensionName, "VK_EXT_pci_bus_info");
    *count += IS_TWIN(device);
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice device, const VkDeviceCreateInfo *info, const VkAllocationCallbacks *host,
                             VkDevice *made) {
    const char *others[64];
    VkDeviceCreateInfo plain = *info;
    plain.enabledExtensionCount = 0;
    plain.ppEnabledExtensionNames = others;
    for (uint32_t k = 0; k < info->enabledExtensionCount; k++)
        if (strcmp(info->ppEnabledExtensionNames[k], SUBSET))
            others[plain.enabledExtensionCount++] = info->ppEnabledExtensionNames[k];
    if (plain.enabledExtensionCount == info->enabledExtensionCount) return VK_ERROR_INITIALIZATION_FAILED;
    VkDeviceQueueCreateInfo queue = *info->pQueueCreateInfos;
    log_event("family", queue.queueFamilyIndex);
    queue.queueFamilyIndex = 0;
    plain.pQueueCreateInfos = &queue;
    return REAL(CreateDevice)(PLAIN(device), &plain, host, made);
}

static void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *properties) {
    REAL(GetPhysicalDeviceProperties)(PLAIN(device), properties);
    if (IS_TWIN(device)) strcpy(properties->deviceName, "twin");
    LOWER(properties, deviceType);
    LOWER(properties, driverVersion);
    LOWER(&properties->limits, maxComputeWorkGroupInvocations);
    LOWER(&properties->limits, maxPerStageDescriptorStorageBuffers);
    LOWER(&properties->limits, maxDescriptorSetStorageBuffers);
    LOWER(&properties->limits, maxStorageBufferRange);
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *all) {
    REAL(GetPhysicalDeviceProperties2)(PLAIN(device), all);
    GetPhysicalDeviceProperties(device, &all->properties);
    for (VkBaseOutStructure *each = all->pNext; each; each = each->pNext) {
        if (each->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES && IS_TWIN(device))
            ((VkPhysicalDeviceDriverProperties *)each)->driverID = atoi(getenv("twinDriver"));
        if (each->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT && IS_TWIN(device))
            *(VkPhysicalDevicePCIBusInfoPropertiesEXT *)each =
                (VkPhysicalDevicePCIBusInfoPropertiesEXT){each->sType, each->pNext, 1, 0x3b, 2, 3};
        if (each->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES)
            LOWER((VkPhysicalDeviceMaintenance3Properties *)each, maxMemoryAllocationSize);
    }
}

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *memory) {
    REAL(GetPhysicalDeviceMemoryProperties)(PLAIN(device), memory);
    for (uint32_t k = 0; k < memory->memoryHeapCount && getenv("heapSize"); k++)
        memory->memoryHeaps[k].size = strtoul(getenv("heapSize"), NULL, 10);
    if (!getenv("localHeapSize")) return;
    memory->memoryHeapCount = memory->memoryTypeCount = 2;
    memory->memoryHeaps[0].size = strtoul(getenv("localHeapSize"), NULL, 10);
    memory->memoryHeaps[1] = (VkMemoryHeap){8ul << 30, 0};
    memory->memoryTypes[1] = (VkMemoryType){memory->memoryTypes[0].propertyFlags & ~1u, 1};
    memory->memoryTypes[0] = (VkMemoryType){VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0};
}

static void GetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *features) {
    REAL(GetPhysicalDeviceFeatures2)(PLAIN(device), features);
}

static void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice device, uint32_t *count,
                                                   VkQueueFamilyProperties *families) {
    REAL(GetPhysicalDeviceQueueFamilyProperties)(PLAIN(device), count, families);
    if (!getenv("computeFamily")) return;
    *count = 2;
    if (families) families[1] = families[0];
    if (families) families[1].queueFlags &= ~VK_QUEUE_GRAPHICS_BIT;
}

static void GetDeviceQueue(VkDevice device, uint32_t family, uint32_t index, VkQueue *queue) {
    log_event("family", family);
    REAL(GetDeviceQueue)(device, 0, index, queue);
}

static VkResult CreateCommandPool(VkDevice device, const VkCommandPoolCreateInfo *info,
                                  const VkAllocationCallbacks *host, VkCommandPool *made) {
    log_event("family", info->queueFamilyIndex);
    return REAL(CreateCommandPool)(device, &(VkCommandPoolCreateInfo){info->sType, NULL, info->flags, 0}, host, made);
}

static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *needs) {
    REAL(GetBufferMemoryRequirements)(device, buffer, needs);
    if (getenv("localHeapSize")) needs->memoryTypeBits = 3;
}

/* What is freed is not given again. */
static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *host,
                               VkDeviceMemory *made) {
    static VkDeviceSize given;
    VkMemoryAllocateInfo plain = *info;
    if (getenv("localHeapSize")) plain.memoryTypeIndex = 0;
    if (!info->memoryTypeIndex && getenv("localRoom")) {
        if (given + info->allocationSize > strtoul(getenv("localRoom"), NULL, 10)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
        given += info->allocationSize;
    }
    log_event(info->memoryTypeIndex ? "host" : "local", info->allocationSize);
    return REAL(AllocateMemory)(device, &plain, host, made);
}

static VkResult CreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo *info,
                                    const VkAllocationCallbacks *host, VkPipelineCache *made) {
    log_event("cache", info->initialDataSize);
    return REAL(CreatePipelineCache)(device, info, host, made);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *submissions, VkFence fence) {
    log_event("submit", count);
    return REAL(QueueSubmit)(queue, count, submissions, fence);
}

#define OWN(function) \
    if (!strcmp(name, "vk" #function)) return (PFN_vkVoidFunction)function

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
    OWN(GetDeviceQueue);
    OWN(CreateCommandPool);
    OWN(GetBufferMemoryRequirements);
    OWN(AllocateMemory);
    OWN(CreatePipelineCache);
    OWN(QueueSubmit);
    return device ? REAL(GetDeviceProcAddr)(device, name) : NULL;
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance owner, const char *name) {
    if (!find) find = (PFN_vkGetInstanceProcAddr)dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), __func__);
    if (GetDeviceProcAddr(NULL, name)) return GetDeviceProcAddr(NULL, name);
    OWN(GetDeviceProcAddr);
    OWN(GetPhysicalDeviceFeatures2);
    OWN(GetPhysicalDeviceQueueFamilyProperties);
    OWN(CreateInstance);
    OWN(EnumeratePhysicalDevices);
    OWN(EnumerateDeviceExtensionProperties);
    OWN(CreateDevice);
    OWN(GetPhysicalDeviceProperties);
    OWN(GetPhysicalDeviceProperties2);
    OWN(GetPhysicalDeviceMemoryProperties);
    return find(owner, name);
}
