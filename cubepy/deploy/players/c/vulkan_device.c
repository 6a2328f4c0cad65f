/* Finds Vulkan's loader at run time, so that an app starts without one, and opens a device with what a bundle needs. */

#include "vulkan_device.h"

#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

enum { MAX_DEVICES = 16, MAX_FAMILIES = 16, NO_FAMILY = MAX_FAMILIES };

/* The loader hides a driver such as MoltenVK without the first, and its device must be opened with the second. Their
   names and the flag are spelt out, since older headers lack them. */
static const char *const PORTABILITY_ENUMERATION = "VK_KHR_portability_enumeration";
static const char *const PORTABILITY_SUBSET = "VK_KHR_portability_subset";
enum { ENUMERATE_PORTABILITY_BIT = 1 };

bool cubepy_vulkan_succeeded(VkResult result, const char *function, cubepy_error *error) {
    if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
        return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "%s ran out of memory", function);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
        return cubepy_fail(error, CUBEPY_UNSUPPORTED, "there is no driver for Vulkan 1.1");
    return result >= 0 || cubepy_fail(error, CUBEPY_DEVICE_FAILED, "%s failed with VkResult %d", function, (int)result);
}

/* The loader is never closed: drivers leave threads and exit handlers. */
static PFN_vkGetInstanceProcAddr open_loader(void) {
#ifdef _WIN32
    HMODULE loader = LoadLibraryA("vulkan-1.dll");
    FARPROC symbol = loader ? GetProcAddress(loader, "vkGetInstanceProcAddr") : NULL;
#else
    static const char *const names[] = {"libvulkan.so.1", "libvulkan.so" /* Android's */, "libvulkan.1.dylib",
                                        "libMoltenVK.dylib"};
#ifdef __APPLE__
    setenv("MVK_CONFIG_FAST_MATH_ENABLED", "0", 0); /* Metal's fast math would drop tests for NaN */
#endif
    void *loader = NULL;
    for (size_t k = 0; !loader && k < sizeof names / sizeof *names; k++) loader = dlopen(names[k], RTLD_NOW);
    void *symbol = loader ? dlsym(loader, "vkGetInstanceProcAddr") : NULL;
#endif
    PFN_vkGetInstanceProcAddr find;
    memcpy(&find, &symbol, sizeof find);
    return find;
}

static VkResult list_extensions(const Vulkan *vk, VkPhysicalDevice physical, uint32_t *count,
                                VkExtensionProperties *extensions) {
    return physical ? vk->EnumerateDeviceExtensionProperties(physical, NULL, count, extensions)
                    : vk->EnumerateInstanceExtensionProperties(NULL, count, extensions);
}

/* Whether the device has it, or with no device, the instance. */
static bool has_extension(const Vulkan *vk, VkPhysicalDevice physical, const char *name, cubepy_error *error) {
    uint32_t count = 0;
    list_extensions(vk, physical, &count, NULL);
    VkExtensionProperties *extensions = calloc((size_t)count + 1, sizeof *extensions);
    if (!extensions) return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the host is out of memory");
    bool is_found = false;
    if (list_extensions(vk, physical, &count, extensions) >= 0)
        for (uint32_t k = 0; k < count; k++) is_found |= !strcmp(extensions[k].extensionName, name);
    free(extensions);
    return is_found;
}

static bool open_instance(Vulkan *vk, cubepy_error *error) {
    PFN_vkGetInstanceProcAddr find = open_loader();
    if (!find) return cubepy_fail(error, CUBEPY_UNSUPPORTED, "the Vulkan loader is not installed");
    vk->EnumerateInstanceExtensionProperties =
        (PFN_vkEnumerateInstanceExtensionProperties)find(NULL, "vkEnumerateInstanceExtensionProperties");
    bool shows_all =
        vk->EnumerateInstanceExtensionProperties && has_extension(vk, NULL, PORTABILITY_ENUMERATION, error);
    if (error->status) return false;
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)find(NULL, "vkCreateInstance");
    VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "cubepy", .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .flags = shows_all ? ENUMERATE_PORTABILITY_BIT : 0,
                                 .pApplicationInfo = &application,
                                 .enabledExtensionCount = shows_all,
                                 .ppEnabledExtensionNames = &PORTABILITY_ENUMERATION};
    VkInstance instance;
    VkResult result = create ? create(&info, NULL, &instance) : VK_ERROR_INCOMPATIBLE_DRIVER;
    if (!cubepy_vulkan_succeeded(result, "vkCreateInstance", error)) return false;
    vk->instance = instance;
    bool has_all = true;
#define FIND(name) has_all &= (vk->name = (PFN_vk##name)find(instance, "vk" #name)) != NULL;
    VULKAN_FUNCTIONS(FIND)
    return has_all || cubepy_fail(error, CUBEPY_UNSUPPORTED, "there is no driver for Vulkan 1.1");
}

/* One without graphics if there is any, since long work there does not hold up the display. */
static uint32_t compute_family(const Vulkan *vk, VkPhysicalDevice physical) {
    VkQueueFamilyProperties families[MAX_FAMILIES];
    uint32_t count = MAX_FAMILIES, found = NO_FAMILY;
    vk->GetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
    for (uint32_t k = 0; k < count; k++) {
        if (!(families[k].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
        if (!(families[k].queueFlags & VK_QUEUE_GRAPHICS_BIT)) return k;
        found = lesser(found, k);
    }
    return found;
}

typedef struct {
    VkPhysicalDeviceFeatures2 all;
    VkPhysicalDevice16BitStorageFeatures storage;
    VkPhysicalDeviceShaderFloat16Int8FeaturesKHR arithmetic;
} Halves;

static void ask_for_halves(Halves *halves) {
    *halves = (Halves){
        {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &halves->storage},
        {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES,
         .pNext = &halves->arithmetic,
         .storageBuffer16BitAccess = VK_TRUE},
        {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES_KHR, .shaderFloat16 = VK_TRUE},
    };
}

static uint32_t features_of(const Vulkan *vk, VkPhysicalDevice physical, cubepy_error *error) {
    const VkSubgroupFeatureFlags operations = VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_VOTE_BIT |
                                              VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_BALLOT_BIT |
                                              VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    VkPhysicalDeviceSubgroupProperties planes = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
    VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &planes};
    vk->GetPhysicalDeviceProperties2(physical, &all);
    uint32_t features = 0;
    if (planes.supportedStages & VK_SHADER_STAGE_COMPUTE_BIT && (planes.supportedOperations & operations) == operations)
        features |= FEATURE_PLANES;
    if (has_extension(vk, physical, VK_KHR_SHADER_FLOAT16_INT8_EXTENSION_NAME, error)) {
        Halves halves;
        ask_for_halves(&halves);
        vk->GetPhysicalDeviceFeatures2(physical, &halves.all);
        if (halves.storage.storageBuffer16BitAccess && halves.arithmetic.shaderFloat16) features |= FEATURE_F16;
    }
    return features;
}

static VkDeviceSize largest_allocation(const Vulkan *vk, VkPhysicalDevice physical) {
    VkPhysicalDeviceMaintenance3Properties own = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES};
    VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &own};
    vk->GetPhysicalDeviceProperties2(physical, &all);
    return own.maxMemoryAllocationSize;
}

/* Some releases of Mesa's driver for Adreno get signed maxima wrong. Only an older cubepy's bundles hold any. */
static bool is_safe_from_turnip(const VkPhysicalDeviceProperties *properties, const Bundle *bundle,
                                cubepy_error *error) {
    bool is_suspect = strstr(properties->deviceName, "Turnip") &&
                      properties->driverVersion >= VK_MAKE_VERSION(25, 3, 0) &&
                      properties->driverVersion < VK_MAKE_VERSION(26, 2, 6);
    for (const Kernel *kernel = bundle->kernels; is_suspect && kernel < bundle->kernels + bundle->kernel_count;
         kernel++) {
        char *code = cubepy_code(bundle, kernel, SPIRV, error);
        bool is_safe = code && !cubepy_has_signed_max(code, kernel->codes[SPIRV].size);
        free(code);
        if (!is_safe)
            return cubepy_fail(error, CUBEPY_UNSUPPORTED,
                               "kernel `%s` takes a maximum of signed integers, which this release of the Turnip "
                               "driver can get wrong. Install Mesa 26.2.6 or later, or export the bundle again.",
                               kernel->name);
    }
    return true;
}

static bool can_run(const Vulkan *vk, VkPhysicalDevice physical, const VkPhysicalDeviceProperties *properties,
                    const Bundle *bundle, cubepy_error *refusal, cubepy_error *error) {
    const VkPhysicalDeviceLimits *own = &properties->limits;
    if (properties->apiVersion < VK_API_VERSION_1_1 || compute_family(vk, physical) == NO_FAMILY)
        return cubepy_fail(refusal, CUBEPY_UNSUPPORTED, "%s lacks Vulkan 1.1 with compute", properties->deviceName);
    Limits limits = {features_of(vk, physical, error),
                     lesser(own->maxComputeWorkGroupInvocations, own->maxComputeWorkGroupSize[0]),
                     own->maxComputeSharedMemorySize,
                     lesser(own->maxPerStageDescriptorStorageBuffers, own->maxDescriptorSetStorageBuffers),
                     own->maxStorageBufferRange};
    return cubepy_fits(bundle, &limits, properties->deviceName, refusal);
}

static int rank_of(VkPhysicalDeviceType type) {
    return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 2 : type == VK_PHYSICAL_DEVICE_TYPE_CPU ? 0 : 1;
}

/* These drivers yield to another for the same GPU, the last most readily: NVK, AMDVLK, AMD's closed one, and Dozen,
   which translates to Direct3D. Older headers lack their names. */
static int demerit(const Vulkan *vk, VkPhysicalDevice physical, cubepy_error *error) {
    static const int second_choices[] = {24, 2, 1, 23};
    VkPhysicalDeviceDriverPropertiesKHR driver = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES_KHR};
    VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &driver};
    if (has_extension(vk, physical, VK_KHR_DRIVER_PROPERTIES_EXTENSION_NAME, error))
        vk->GetPhysicalDeviceProperties2(physical, &all);
    for (int k = 0; k < 4; k++)
        if ((int)driver.driverID == second_choices[k]) return k + 1;
    return 0;
}

/* The first device that can run the bundle, or a better driver for the same GPU. */
static VkPhysicalDevice first_of_rank(const Vulkan *vk, const Bundle *bundle, const VkPhysicalDevice *devices,
                                      uint32_t count, int rank, cubepy_error *refusal, cubepy_error *error) {
    VkPhysicalDevice best = NULL;
    VkPhysicalDeviceProperties own, chosen = {0};
    for (uint32_t k = 0; k < count; k++) {
        vk->GetPhysicalDeviceProperties(devices[k], &own);
        bool is_better = !best || (own.vendorID == chosen.vendorID && own.deviceID == chosen.deviceID &&
                                   demerit(vk, devices[k], error) < demerit(vk, best, error));
        if (is_better && rank_of(own.deviceType) == rank && can_run(vk, devices[k], &own, bundle, refusal, error)) {
            best = devices[k];
            chosen = own;
        }
    }
    return best;
}

/* A software driver is taken only where there is no GPU, so that it cannot quietly stand in for one. */
static VkPhysicalDevice choose(const Vulkan *vk, const Bundle *bundle, cubepy_error *error) {
    VkPhysicalDevice devices[MAX_DEVICES], found;
    uint32_t count = MAX_DEVICES;
    cubepy_error refusal = {CUBEPY_OK, ""};
    if (vk->EnumeratePhysicalDevices(vk->instance, &count, devices) < 0) count = 0;
    for (int rank = 2; rank > 0 || (rank == 0 && refusal.status == CUBEPY_OK); rank--)
        if ((found = first_of_rank(vk, bundle, devices, count, rank, &refusal, error))) return found;
    if (refusal.status) cubepy_fail(error, refusal.status, "%s", refusal.message);
    cubepy_fail(error, CUBEPY_UNSUPPORTED, "Vulkan lists no GPU");
    return NULL;
}

bool cubepy_open_vulkan(Vulkan *vk, Bundle *bundle, char name[DEVICE_NAME_BYTES], cubepy_error *error) {
    VkPhysicalDevice physical = open_instance(vk, error) ? choose(vk, bundle, error) : NULL;
    if (!physical) return false;
    vk->GetPhysicalDeviceProperties(physical, &vk->properties);
    memcpy(name, vk->properties.deviceName, DEVICE_NAME_BYTES);
    if (!cubepy_watch_loops(bundle, name, cubepy_watch_spirv, error)) return false;
    /* Again, with any binding that it has gained. */
    if (!can_run(vk, physical, &vk->properties, bundle, error, error)) return false;
    if (!is_safe_from_turnip(&vk->properties, bundle, error)) return false;
    vk->family = compute_family(vk, physical);
    vk->GetPhysicalDeviceMemoryProperties(physical, &vk->memory);
    vk->largest_allocation = largest_allocation(vk, physical);

    bool needs_halves = false;
    for (uint32_t k = 0; k < bundle->kernel_count; k++) needs_halves |= bundle->kernels[k].features & FEATURE_F16;
    Halves halves;
    ask_for_halves(&halves);
    const char *extensions[2];
    uint32_t count = 0;
    if (needs_halves) extensions[count++] = VK_KHR_SHADER_FLOAT16_INT8_EXTENSION_NAME;
    if (has_extension(vk, physical, PORTABILITY_SUBSET, error)) extensions[count++] = PORTABILITY_SUBSET;
    const float priority = 1;
    VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = vk->family,
                                     .queueCount = 1,
                                     .pQueuePriorities = &priority};
    VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = needs_halves ? &halves.all : NULL,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = count,
                               .ppEnabledExtensionNames = extensions};
    VkDevice device;
    if (error->status || !CALL(CreateDevice, physical, &info, NULL, &device)) return false;
    vk->device = device;
    vk->GetDeviceQueue(device, vk->family, 0, &vk->queue);
    return true;
}

void cubepy_close_vulkan(Vulkan *vk) {
    if (vk->device) vk->DestroyDevice(vk->device, NULL);
    if (vk->instance && vk->DestroyInstance) vk->DestroyInstance(vk->instance, NULL);
}
