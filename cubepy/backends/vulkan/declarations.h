/* The part of Vulkan that cubepy calls, for cffi. Fields named `unused...` stand for ones that it
   never touches. Enums are plain integers, and handles are integers too: cffi passes those fastest.
   A test holds every name, offset, value and signature here to the Khronos headers.
   After a change, run scripts/compile_declarations.py. */

typedef uintptr_t VkInstance, VkPhysicalDevice, VkDevice, VkQueue, VkCommandBuffer;
typedef uint64_t VkRenderPass, VkFramebuffer, VkQueryPool;
typedef uint64_t VkBuffer, VkDeviceMemory, VkFence, VkCommandPool, VkShaderModule, VkPipeline, VkPipelineCache,
    VkPipelineLayout, VkDescriptorSetLayout, VkDescriptorPool, VkDescriptorSet, VkDescriptorUpdateTemplate;
typedef int32_t VkResult;

enum VkConstant {
    VK_SUCCESS = 0,
    VK_NOT_READY = 1,
    VK_TIMEOUT = 2,
    VK_INCOMPLETE = 5,
    VK_ERROR_OUT_OF_HOST_MEMORY = -1,
    VK_ERROR_OUT_OF_DEVICE_MEMORY = -2,
    VK_ERROR_INITIALIZATION_FAILED = -3,
    VK_ERROR_DEVICE_LOST = -4,
    VK_ERROR_MEMORY_MAP_FAILED = -5,
    VK_ERROR_LAYER_NOT_PRESENT = -6,
    VK_ERROR_EXTENSION_NOT_PRESENT = -7,
    VK_ERROR_FEATURE_NOT_PRESENT = -8,
    VK_ERROR_INCOMPATIBLE_DRIVER = -9,
    VK_ERROR_TOO_MANY_OBJECTS = -10,
    VK_ERROR_UNKNOWN = -13,

    VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR = 1,
    VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU = 2,
    VK_PHYSICAL_DEVICE_TYPE_CPU = 4,
    VK_DRIVER_ID_AMD_PROPRIETARY = 1,
    VK_DRIVER_ID_AMD_OPEN_SOURCE = 2,
    VK_DRIVER_ID_MESA_DOZEN = 23,
    VK_DRIVER_ID_MESA_NVK = 24,
    VK_QUEUE_GRAPHICS_BIT = 1,
    VK_QUEUE_COMPUTE_BIT = 2,
    VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 1,
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 2,
    VK_MEMORY_PROPERTY_HOST_COHERENT_BIT = 4,
    VK_MEMORY_PROPERTY_HOST_CACHED_BIT = 8,
    VK_BUFFER_USAGE_TRANSFER_SRC_BIT = 1,
    VK_BUFFER_USAGE_TRANSFER_DST_BIT = 2,
    VK_BUFFER_USAGE_STORAGE_BUFFER_BIT = 0x20,
    VK_SHADER_STAGE_COMPUTE_BIT = 0x20,
    VK_SUBGROUP_FEATURE_BASIC_BIT = 1,
    VK_SUBGROUP_FEATURE_VOTE_BIT = 2,
    VK_SUBGROUP_FEATURE_ARITHMETIC_BIT = 4,
    VK_SUBGROUP_FEATURE_BALLOT_BIT = 8,
    VK_SUBGROUP_FEATURE_SHUFFLE_BIT = 0x10,
    VK_COMPONENT_TYPE_FLOAT16_KHR = 0,
    VK_COMPONENT_TYPE_FLOAT32_KHR = 1,
    VK_COMPONENT_TYPE_BFLOAT16_KHR = 1000141000,
    VK_SCOPE_SUBGROUP_KHR = 3,
    VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE = 2,
    VK_DESCRIPTOR_TYPE_STORAGE_BUFFER = 7,
    VK_DESCRIPTOR_UPDATE_TEMPLATE_TYPE_DESCRIPTOR_SET = 0,
    VK_PIPELINE_BIND_POINT_COMPUTE = 1,
    VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT = 2,
    VK_COMMAND_POOL_CREATE_TRANSIENT_BIT = 1,
    VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT = 1,
    VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT = 4,
    VK_COMMAND_BUFFER_LEVEL_PRIMARY = 0,
    VK_COMMAND_BUFFER_LEVEL_SECONDARY = 1,
    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 0x800,
    VK_PIPELINE_STAGE_TRANSFER_BIT = 0x1000,
    VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT = 0x2000,
    VK_PIPELINE_STAGE_HOST_BIT = 0x4000,
    VK_ACCESS_SHADER_READ_BIT = 0x20,
    VK_ACCESS_SHADER_WRITE_BIT = 0x40,
    VK_ACCESS_TRANSFER_READ_BIT = 0x800,
    VK_ACCESS_TRANSFER_WRITE_BIT = 0x1000,
    VK_ACCESS_HOST_READ_BIT = 0x2000,
    VK_QUERY_TYPE_TIMESTAMP = 2,
    VK_QUERY_RESULT_64_BIT = 1,
    VK_QUERY_RESULT_WAIT_BIT = 2,

    VK_STRUCTURE_TYPE_APPLICATION_INFO = 0,
    VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1,
    VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO = 2,
    VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO = 3,
    VK_STRUCTURE_TYPE_SUBMIT_INFO = 4,
    VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO = 5,
    VK_STRUCTURE_TYPE_FENCE_CREATE_INFO = 8,
    VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO = 11,
    VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO = 12,
    VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO = 16,
    VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO = 17,
    VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO = 18,
    VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO = 29,
    VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO = 30,
    VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO = 32,
    VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO = 33,
    VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO = 34,
    VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO = 39,
    VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO = 40,
    VK_STRUCTURE_TYPE_COMMAND_BUFFER_INHERITANCE_INFO = 41,
    VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO = 42,
    VK_STRUCTURE_TYPE_MEMORY_BARRIER = 46,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2 = 1000059000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES = 1000082000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES = 1000083000,
    VK_STRUCTURE_TYPE_DESCRIPTOR_UPDATE_TEMPLATE_CREATE_INFO = 1000085000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES = 1000094000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES = 1000168000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES = 1000196000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT = 1000212000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES = 1000197000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES = 1000211000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES = 1000175000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES = 1000225000,
    VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO = 1000225001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES = 1000225002,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT = 1000260000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV = 1000154001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_AMD = 1000185000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD = 1000227000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_BUILTINS_PROPERTIES_ARM = 1000497001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES = 1000413001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR = 1000141000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES = 1000280000,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES = 1000280001,
    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR = 1000506000,
    VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR = 1000506001
};

/* Instances and what a device can do. */

typedef struct {
    int sType; void *pNext;
    char *pApplicationName; uint32_t applicationVersion; char *pEngineName; uint32_t engineVersion, apiVersion;
} VkApplicationInfo;
typedef struct {
    int sType; void *pNext; uint32_t flags; VkApplicationInfo *pApplicationInfo;
    uint32_t enabledLayerCount; char **ppEnabledLayerNames; uint32_t enabledExtensionCount; char **ppEnabledExtensionNames;
} VkInstanceCreateInfo;
typedef struct { char extensionName[256]; uint32_t specVersion; } VkExtensionProperties;
typedef struct { uint32_t queueFlags, queueCount, timestampValidBits, unused[3]; } VkQueueFamilyProperties;
typedef struct {
    uint32_t unused0[7], maxStorageBufferRange, maxPushConstantsSize, maxMemoryAllocationCount, unused1;
    uint64_t unused2[2];
    uint32_t unused3[3], maxPerStageDescriptorStorageBuffers, unused4[7], maxDescriptorSetStorageBuffers, unused5[26];
    uint32_t maxComputeSharedMemorySize, maxComputeWorkGroupCount[3], maxComputeWorkGroupInvocations, maxComputeWorkGroupSize[3];
    uint64_t unused6[22];
    float timestampPeriod; uint32_t unused7[19];
} VkPhysicalDeviceLimits;
typedef struct {
    uint32_t apiVersion, driverVersion, vendorID, deviceID; int deviceType;
    char deviceName[256]; uint8_t pipelineCacheUUID[16]; VkPhysicalDeviceLimits limits; uint32_t unused[5];
} VkPhysicalDeviceProperties;
typedef struct { int sType; void *pNext; VkPhysicalDeviceProperties properties; } VkPhysicalDeviceProperties2;
typedef struct {
    int sType; void *pNext; uint32_t subgroupSize, supportedStages, supportedOperations, unused;
} VkPhysicalDeviceSubgroupProperties;
typedef struct {
    int sType; void *pNext; uint32_t unused; uint64_t maxMemoryAllocationSize;
} VkPhysicalDeviceMaintenance3Properties;
typedef struct { int sType; void *pNext; uint64_t maxBufferSize; } VkPhysicalDeviceMaintenance4Properties;
typedef struct {
    int sType; void *pNext; int driverID; char driverName[256], driverInfo[256]; uint8_t unused[4];
} VkPhysicalDeviceDriverProperties;
typedef struct {
    int sType; void *pNext; uint32_t pciDomain, pciBus, pciDevice, pciFunction;
} VkPhysicalDevicePCIBusInfoPropertiesEXT;
typedef struct {
    int sType; void *pNext; int denormBehaviorIndependence, roundingModeIndependence;
    uint32_t shaderSignedZeroInfNanPreserveFloat16, shaderSignedZeroInfNanPreserveFloat32, shaderSignedZeroInfNanPreserveFloat64;
    uint32_t unused1[6], shaderRoundingModeRTEFloat16, shaderRoundingModeRTEFloat32, shaderRoundingModeRTEFloat64, unused2[3];
} VkPhysicalDeviceFloatControlsProperties;
typedef struct {
    int sType; void *pNext;
    uint32_t minSubgroupSize, maxSubgroupSize, maxComputeWorkgroupSubgroups, requiredSubgroupSizeStages;
} VkPhysicalDeviceSubgroupSizeControlProperties;
typedef struct { int sType; void *pNext; uint32_t shaderSMCount, unused; } VkPhysicalDeviceShaderSMBuiltinsPropertiesNV;
typedef struct {
    int sType; void *pNext; uint32_t unused0[12], maxVgprAllocation, unused1;
} VkPhysicalDeviceShaderCorePropertiesAMD;
typedef struct { int sType; void *pNext; uint32_t unused, activeComputeUnitCount; } VkPhysicalDeviceShaderCoreProperties2AMD;
typedef struct {
    int sType; void *pNext; uint64_t unused0; uint32_t shaderCoreCount, unused1;
} VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM;
typedef struct {
    int sType; void *pNext; uint32_t MSize, NSize, KSize; int AType, BType, CType, ResultType;
    uint32_t saturatingAccumulation; int scope;
} VkCooperativeMatrixPropertiesKHR;
typedef struct { uint32_t propertyFlags, heapIndex; } VkMemoryType;
typedef struct { uint64_t size; uint32_t flags; } VkMemoryHeap;
typedef struct {
    uint32_t memoryTypeCount; VkMemoryType memoryTypes[32]; uint32_t memoryHeapCount; VkMemoryHeap memoryHeaps[16];
} VkPhysicalDeviceMemoryProperties;

typedef struct { uint32_t unused0[39], shaderFloat64, shaderInt64, unused1[14]; } VkPhysicalDeviceFeatures;
typedef struct { int sType; void *pNext; VkPhysicalDeviceFeatures features; } VkPhysicalDeviceFeatures2;
typedef struct { int sType; void *pNext; uint32_t storageBuffer16BitAccess, unused[3]; } VkPhysicalDevice16BitStorageFeatures;
typedef struct { int sType; void *pNext; uint32_t shaderFloat16, unused; } VkPhysicalDeviceShaderFloat16Int8Features;
typedef struct {
    int sType; void *pNext; uint32_t vulkanMemoryModel, vulkanMemoryModelDeviceScope, unused;
} VkPhysicalDeviceVulkanMemoryModelFeatures;
typedef struct { int sType; void *pNext; uint32_t cooperativeMatrix, unused; } VkPhysicalDeviceCooperativeMatrixFeaturesKHR;
typedef struct {
    int sType; void *pNext; uint32_t shaderBFloat16Type, unused, shaderBFloat16CooperativeMatrix;
} VkPhysicalDeviceShaderBfloat16FeaturesKHR;
typedef struct { int sType; void *pNext; uint32_t shaderIntegerDotProduct; } VkPhysicalDeviceShaderIntegerDotProductFeatures;
typedef struct {
    int sType; void *pNext; uint32_t unused0[4], integerDotProduct4x8BitPackedSignedAccelerated, unused1[25];
} VkPhysicalDeviceShaderIntegerDotProductProperties;
typedef struct {
    int sType; void *pNext; uint32_t shaderBufferFloat32Atomics, shaderBufferFloat32AtomicAdd, unused0[2];
    uint32_t shaderSharedFloat32Atomics, shaderSharedFloat32AtomicAdd, unused1[6];
} VkPhysicalDeviceShaderAtomicFloatFeaturesEXT;
typedef struct {
    int sType; void *pNext; uint32_t subgroupSizeControl, computeFullSubgroups;
} VkPhysicalDeviceSubgroupSizeControlFeatures;
typedef struct {
    int sType; void *pNext; uint32_t shaderSubgroupExtendedTypes;
} VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures;

typedef struct {
    int sType; void *pNext; uint32_t flags, queueFamilyIndex, queueCount; float *pQueuePriorities;
} VkDeviceQueueCreateInfo;
typedef struct {
    int sType; void *pNext; uint32_t flags, queueCreateInfoCount; VkDeviceQueueCreateInfo *pQueueCreateInfos;
    uint32_t enabledLayerCount; char **ppEnabledLayerNames; uint32_t enabledExtensionCount; char **ppEnabledExtensionNames;
    void *pEnabledFeatures;
} VkDeviceCreateInfo;

/* Memory. */

typedef struct {
    int sType; void *pNext; uint32_t flags; uint64_t size; uint32_t usage; int sharingMode;
    uint32_t queueFamilyIndexCount; uint32_t *pQueueFamilyIndices;
} VkBufferCreateInfo;
typedef struct { uint64_t size, alignment; uint32_t memoryTypeBits; } VkMemoryRequirements;
typedef struct { int sType; void *pNext; uint64_t allocationSize; uint32_t memoryTypeIndex; } VkMemoryAllocateInfo;
typedef struct { uint64_t srcOffset, dstOffset, size; } VkBufferCopy;
typedef struct { int sType; void *pNext; uint32_t srcAccessMask, dstAccessMask; } VkMemoryBarrier;

/* Pipelines and descriptors. */

typedef struct { VkBuffer buffer; uint64_t offset, range; } VkDescriptorBufferInfo;
typedef struct {
    uint32_t binding; int descriptorType; uint32_t descriptorCount, stageFlags; void *pImmutableSamplers;
} VkDescriptorSetLayoutBinding;
typedef struct {
    int sType; void *pNext; uint32_t flags, bindingCount; VkDescriptorSetLayoutBinding *pBindings;
} VkDescriptorSetLayoutCreateInfo;
typedef struct { uint32_t stageFlags, offset, size; } VkPushConstantRange;
typedef struct {
    int sType; void *pNext; uint32_t flags, setLayoutCount; VkDescriptorSetLayout *pSetLayouts;
    uint32_t pushConstantRangeCount; VkPushConstantRange *pPushConstantRanges;
} VkPipelineLayoutCreateInfo;
typedef struct {
    uint32_t dstBinding, dstArrayElement, descriptorCount; int descriptorType; size_t offset, stride;
} VkDescriptorUpdateTemplateEntry;
typedef struct {
    int sType; void *pNext; uint32_t flags, descriptorUpdateEntryCount; VkDescriptorUpdateTemplateEntry *pDescriptorUpdateEntries;
    int templateType; VkDescriptorSetLayout descriptorSetLayout; int pipelineBindPoint; VkPipelineLayout pipelineLayout; uint32_t set;
} VkDescriptorUpdateTemplateCreateInfo;
typedef struct { int type; uint32_t descriptorCount; } VkDescriptorPoolSize;
typedef struct {
    int sType; void *pNext; uint32_t flags, maxSets, poolSizeCount; VkDescriptorPoolSize *pPoolSizes;
} VkDescriptorPoolCreateInfo;
typedef struct {
    int sType; void *pNext; VkDescriptorPool descriptorPool; uint32_t descriptorSetCount; VkDescriptorSetLayout *pSetLayouts;
} VkDescriptorSetAllocateInfo;
typedef struct { int sType; void *pNext; uint32_t flags; size_t codeSize; void *pCode; } VkShaderModuleCreateInfo;
typedef struct { int sType; void *pNext; uint32_t flags; size_t initialDataSize; void *pInitialData; } VkPipelineCacheCreateInfo;
typedef struct { int sType; void *pNext; uint32_t requiredSubgroupSize; } VkPipelineShaderStageRequiredSubgroupSizeCreateInfo;
typedef struct {
    int sType; void *pNext; uint32_t flags; int stage; VkShaderModule module; char *pName; void *pSpecializationInfo;
} VkPipelineShaderStageCreateInfo;
typedef struct {
    int sType; void *pNext; uint32_t flags; VkPipelineShaderStageCreateInfo stage; VkPipelineLayout layout;
    VkPipeline basePipelineHandle; int32_t basePipelineIndex;
} VkComputePipelineCreateInfo;

/* Commands. */

typedef struct { int sType; void *pNext; uint32_t flags, queueFamilyIndex; } VkCommandPoolCreateInfo;
typedef struct {
    int sType; void *pNext; VkCommandPool commandPool; int level; uint32_t commandBufferCount;
} VkCommandBufferAllocateInfo;
typedef struct {
    int sType; void *pNext; VkRenderPass renderPass; uint32_t subpass; VkFramebuffer framebuffer;
    uint32_t occlusionQueryEnable, queryFlags, pipelineStatistics;
} VkCommandBufferInheritanceInfo;
typedef struct { int sType; void *pNext; uint32_t flags; void *pInheritanceInfo; } VkCommandBufferBeginInfo;
typedef struct { int sType; void *pNext; uint32_t flags; } VkFenceCreateInfo;
typedef struct {
    int sType; void *pNext; uint32_t flags; int queryType; uint32_t queryCount, pipelineStatistics;
} VkQueryPoolCreateInfo;
typedef struct {
    int sType; void *pNext; uint32_t waitSemaphoreCount; void *pWaitSemaphores, *pWaitDstStageMask;
    uint32_t commandBufferCount; VkCommandBuffer *pCommandBuffers; uint32_t signalSemaphoreCount; void *pSignalSemaphores;
} VkSubmitInfo;

/* The loader exports this one; the rest are looked up through it. */

void *vkGetInstanceProcAddr(VkInstance, char *);

typedef void *(*PFN_vkGetDeviceProcAddr)(VkDevice, char *);
typedef VkResult (*PFN_vkEnumerateInstanceVersion)(uint32_t *);
typedef VkResult (*PFN_vkEnumerateInstanceExtensionProperties)(char *, uint32_t *, VkExtensionProperties *);
typedef VkResult (*PFN_vkCreateInstance)(VkInstanceCreateInfo *, void *, VkInstance *);
typedef VkResult (*PFN_vkEnumeratePhysicalDevices)(VkInstance, uint32_t *, VkPhysicalDevice *);
typedef VkResult (*PFN_vkEnumerateDeviceExtensionProperties)(VkPhysicalDevice, char *, uint32_t *, VkExtensionProperties *);
typedef void (*PFN_vkGetPhysicalDeviceProperties)(VkPhysicalDevice, VkPhysicalDeviceProperties *);
typedef void (*PFN_vkGetPhysicalDeviceProperties2)(VkPhysicalDevice, VkPhysicalDeviceProperties2 *);
typedef void (*PFN_vkGetPhysicalDeviceFeatures2)(VkPhysicalDevice, VkPhysicalDeviceFeatures2 *);
typedef void (*PFN_vkGetPhysicalDeviceMemoryProperties)(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties *);
typedef void (*PFN_vkGetPhysicalDeviceQueueFamilyProperties)(VkPhysicalDevice, uint32_t *, VkQueueFamilyProperties *);
typedef VkResult (*PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)(VkPhysicalDevice, uint32_t *, VkCooperativeMatrixPropertiesKHR *);
typedef VkResult (*PFN_vkCreateDevice)(VkPhysicalDevice, VkDeviceCreateInfo *, void *, VkDevice *);
typedef void (*PFN_vkGetDeviceQueue)(VkDevice, uint32_t, uint32_t, VkQueue *);
typedef VkResult (*PFN_vkCreateBuffer)(VkDevice, VkBufferCreateInfo *, void *, VkBuffer *);
typedef void (*PFN_vkDestroyBuffer)(VkDevice, VkBuffer, void *);
typedef void (*PFN_vkGetBufferMemoryRequirements)(VkDevice, VkBuffer, VkMemoryRequirements *);
typedef VkResult (*PFN_vkAllocateMemory)(VkDevice, VkMemoryAllocateInfo *, void *, VkDeviceMemory *);
typedef void (*PFN_vkFreeMemory)(VkDevice, VkDeviceMemory, void *);
typedef VkResult (*PFN_vkBindBufferMemory)(VkDevice, VkBuffer, VkDeviceMemory, uint64_t);
typedef VkResult (*PFN_vkMapMemory)(VkDevice, VkDeviceMemory, uint64_t, uint64_t, uint32_t, void **);
typedef VkResult (*PFN_vkCreateDescriptorSetLayout)(VkDevice, VkDescriptorSetLayoutCreateInfo *, void *, VkDescriptorSetLayout *);
typedef VkResult (*PFN_vkCreatePipelineLayout)(VkDevice, VkPipelineLayoutCreateInfo *, void *, VkPipelineLayout *);
typedef VkResult (*PFN_vkCreateDescriptorUpdateTemplate)(VkDevice, VkDescriptorUpdateTemplateCreateInfo *, void *, VkDescriptorUpdateTemplate *);
typedef VkResult (*PFN_vkCreateDescriptorPool)(VkDevice, VkDescriptorPoolCreateInfo *, void *, VkDescriptorPool *);
typedef void (*PFN_vkDestroyDescriptorPool)(VkDevice, VkDescriptorPool, void *);
typedef VkResult (*PFN_vkAllocateDescriptorSets)(VkDevice, VkDescriptorSetAllocateInfo *, VkDescriptorSet *);
typedef void (*PFN_vkUpdateDescriptorSetWithTemplate)(VkDevice, VkDescriptorSet, VkDescriptorUpdateTemplate, char *);
typedef VkResult (*PFN_vkCreateShaderModule)(VkDevice, VkShaderModuleCreateInfo *, void *, VkShaderModule *);
typedef void (*PFN_vkDestroyShaderModule)(VkDevice, VkShaderModule, void *);
typedef VkResult (*PFN_vkCreatePipelineCache)(VkDevice, VkPipelineCacheCreateInfo *, void *, VkPipelineCache *);
typedef VkResult (*PFN_vkGetPipelineCacheData)(VkDevice, VkPipelineCache, size_t *, void *);
typedef void (*PFN_vkDestroyPipelineCache)(VkDevice, VkPipelineCache, void *);
typedef VkResult (*PFN_vkCreateComputePipelines)(VkDevice, VkPipelineCache, uint32_t, VkComputePipelineCreateInfo *, void *, VkPipeline *);
typedef void (*PFN_vkDestroyPipeline)(VkDevice, VkPipeline, void *);
typedef VkResult (*PFN_vkCreateCommandPool)(VkDevice, VkCommandPoolCreateInfo *, void *, VkCommandPool *);
typedef VkResult (*PFN_vkResetCommandPool)(VkDevice, VkCommandPool, uint32_t);
typedef VkResult (*PFN_vkAllocateCommandBuffers)(VkDevice, VkCommandBufferAllocateInfo *, VkCommandBuffer *);
typedef VkResult (*PFN_vkBeginCommandBuffer)(VkCommandBuffer, VkCommandBufferBeginInfo *);
typedef VkResult (*PFN_vkEndCommandBuffer)(VkCommandBuffer);
typedef VkResult (*PFN_vkCreateFence)(VkDevice, VkFenceCreateInfo *, void *, VkFence *);
typedef VkResult (*PFN_vkResetFences)(VkDevice, uint32_t, VkFence *);
typedef VkResult (*PFN_vkWaitForFences)(VkDevice, uint32_t, VkFence *, uint32_t, uint64_t);
typedef VkResult (*PFN_vkGetFenceStatus)(VkDevice, VkFence);
typedef VkResult (*PFN_vkQueueSubmit)(VkQueue, uint32_t, VkSubmitInfo *, VkFence);
typedef VkResult (*PFN_vkCreateQueryPool)(VkDevice, VkQueryPoolCreateInfo *, void *, VkQueryPool *);
typedef VkResult (*PFN_vkGetQueryPoolResults)(VkDevice, VkQueryPool, uint32_t, uint32_t, size_t, void *, uint64_t, uint32_t);
typedef void (*PFN_vkCmdResetQueryPool)(VkCommandBuffer, VkQueryPool, uint32_t, uint32_t);
typedef void (*PFN_vkCmdWriteTimestamp)(VkCommandBuffer, int, VkQueryPool, uint32_t);
typedef void (*PFN_vkCmdBindPipeline)(VkCommandBuffer, int, VkPipeline);
typedef void (*PFN_vkCmdBindDescriptorSets)(VkCommandBuffer, int, VkPipelineLayout, uint32_t, uint32_t, VkDescriptorSet *, uint32_t, void *);
typedef void (*PFN_vkCmdPushConstants)(VkCommandBuffer, VkPipelineLayout, uint32_t, uint32_t, uint32_t, char *);
typedef void (*PFN_vkCmdDispatch)(VkCommandBuffer, uint32_t, uint32_t, uint32_t);
typedef void (*PFN_vkCmdExecuteCommands)(VkCommandBuffer, uint32_t, VkCommandBuffer *);
typedef void (*PFN_vkCmdUpdateBuffer)(VkCommandBuffer, VkBuffer, uint64_t, uint64_t, void *);
typedef void (*PFN_vkCmdCopyBuffer)(VkCommandBuffer, VkBuffer, VkBuffer, uint32_t, VkBufferCopy *);
typedef void (*PFN_vkCmdPipelineBarrier)(VkCommandBuffer, uint32_t, uint32_t, uint32_t, uint32_t, VkMemoryBarrier *, uint32_t, void *, uint32_t, void *);
