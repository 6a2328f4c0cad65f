/* Preloaded, it shows Mesa an Intel GPU that accepts all work and does none. Debian packages such a shim for the other
   vendors. RIG_PCI_ID names the chip, and the compiler takes what it knows of that from Mesa's own table. */

#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <i915_drm.h>
#include <xf86drm.h>

enum { PAGE_BYTES = 1 << 16, SUBSLICES = 4 };
static const __u64 HEAP_BYTES = 8ull << 30, ADDRESS_BYTES = 1ull << 48, FILE_BYTES = 1ull << 42;

static int setting(const char *name) { return (int)strtol(getenv(name), NULL, 0); }

/* The device's node is a sparse file, and a buffer's handle is the number of its first page there. */
static drmDevicePtr the_device(void) {
    static char path[32], *nodes[DRM_NODE_MAX];
    static drmPciBusInfo bus = {.dev = 2};
    static drmPciDeviceInfo chip = {.vendor_id = 0x8086, .revision_id = 8};
    static drmDevice device = {nodes, 1 << DRM_NODE_RENDER, DRM_BUS_PCI, {.pci = &bus}, {.pci = &chip}};
    if (!chip.device_id) {
        int file = memfd_create("i915", 0);
        if (ftruncate(file, FILE_BYTES)) abort();
        snprintf(path, sizeof path, "/proc/self/fd/%d", file);
        nodes[DRM_NODE_PRIMARY] = nodes[DRM_NODE_RENDER] = path;
        chip.device_id = setting("RIG_PCI_ID");
    }
    return &device;
}

static __u32 new_handle(__u64 bytes) {
    static atomic_uint next_page = 1;
    return atomic_fetch_add(&next_page, bytes / PAGE_BYTES + 1);
}

int drmGetDevices2(uint32_t flags, drmDevicePtr devices[], int room) {
    if (devices) devices[0] = the_device();
    return 1;
}

int drmGetDevice2(int file, uint32_t flags, drmDevicePtr *device) {
    *device = the_device();
    return 0;
}

void drmFreeDevice(drmDevicePtr *device) {}
void drmFreeDevices(drmDevicePtr devices[], int count) {}

static int topology(struct drm_i915_query_topology_info *info) {
    int units = setting("RIG_EXECUTION_UNITS"), stride = units / 8;
    *info = (struct drm_i915_query_topology_info){
        .max_slices = 1, .max_subslices = SUBSLICES, .max_eus_per_subslice = units,
        .subslice_offset = 1, .subslice_stride = 1, .eu_offset = 2, .eu_stride = stride};
    info->data[0] = 1;
    info->data[1] = (1 << SUBSLICES) - 1;
    memset(info->data + 2, 0xFF, SUBSLICES * stride);
    return sizeof *info + 2 + SUBSLICES * stride;
}

static int engines(struct drm_i915_query_engine_info *info) {
    info->num_engines = 1; /* all zeros is the render engine */
    return sizeof *info + sizeof *info->engines;
}

static int heaps(struct drm_i915_query_memory_regions *info) {
    info->num_regions = 1 + setting("RIG_DISCRETE");
    for (__u32 k = 0; k < info->num_regions; k++)
        info->regions[k] = (struct drm_i915_memory_region_info){
            .region.memory_class = k, .probed_size = HEAP_BYTES, .unallocated_size = HEAP_BYTES,
            .probed_cpu_visible_size = HEAP_BYTES, .unallocated_cpu_visible_size = HEAP_BYTES};
    return sizeof *info + info->num_regions * sizeof *info->regions;
}

static void answer(struct drm_i915_query_item *item) {
    __u64 words[64] = {0};
    int bytes = -EINVAL;
    switch (item->query_id) {
    case DRM_I915_QUERY_TOPOLOGY_INFO:
    case DRM_I915_QUERY_GEOMETRY_SUBSLICES: bytes = topology((void *)words); break;
    case DRM_I915_QUERY_ENGINE_INFO: bytes = engines((void *)words); break;
    case DRM_I915_QUERY_MEMORY_REGIONS: bytes = heaps((void *)words); break;
    }
    if (item->length && bytes > 0) memcpy((void *)item->data_ptr, words, bytes);
    item->length = bytes;
}

static int parameter(int which) {
    switch (which) {
    case I915_PARAM_CHIPSET_ID: return the_device()->deviceinfo.pci->device_id;
    case I915_PARAM_REVISION: return the_device()->deviceinfo.pci->revision_id;
    case I915_PARAM_CS_TIMESTAMP_FREQUENCY: return 19200000;
    case I915_PARAM_MMAP_GTT_VERSION: return 4;
    case I915_PARAM_PERF_REVISION: return 0;
    default: return 1; /* the kernel has each feature that Mesa asks about */
    }
}

int ioctl(int file, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    union {
        struct drm_version version;
        struct drm_get_cap capability;
        struct drm_syncobj_create fence;
        struct drm_i915_getparam parameter;
        struct drm_i915_query query;
        struct drm_i915_gem_create buffer;
        struct drm_i915_gem_userptr imported;
        struct drm_i915_gem_mmap_offset mapping;
        struct drm_i915_gem_get_aperture aperture;
        struct drm_i915_gem_context_create context;
        struct drm_i915_gem_context_param option;
        struct drm_i915_gem_vm_control space;
    } *as = va_arg(arguments, void *);
    va_end(arguments);
    if (_IOC_TYPE(request) != DRM_IOCTL_BASE) return syscall(SYS_ioctl, file, request, as);

    switch (_IOC_NR(request)) {
    case _IOC_NR(DRM_IOCTL_VERSION):
        as->version.version_major = 1;
        as->version.name_len = as->version.date_len = as->version.desc_len = 4;
        char *texts[] = {as->version.name, as->version.date, as->version.desc};
        for (int k = 0; k < 3; k++)
            if (texts[k]) memcpy(texts[k], "i915", 4);
        break;
    case _IOC_NR(DRM_IOCTL_GET_CAP): as->capability.value = 1; break;
    case _IOC_NR(DRM_IOCTL_SYNCOBJ_CREATE): as->fence.handle = 1; break;
    case _IOC_NR(DRM_IOCTL_I915_GETPARAM): *as->parameter.value = parameter(as->parameter.param); break;
    case _IOC_NR(DRM_IOCTL_I915_QUERY):
        for (__u32 k = 0; k < as->query.num_items; k++) answer((struct drm_i915_query_item *)as->query.items_ptr + k);
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE):
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE_EXT): as->buffer.handle = new_handle(as->buffer.size); break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_USERPTR): as->imported.handle = new_handle(0); break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_MMAP_OFFSET): as->mapping.offset = (__u64)as->mapping.handle * PAGE_BYTES; break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_GET_APERTURE): as->aperture.aper_size = ADDRESS_BYTES; break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_CREATE): as->context.ctx_id = 1; break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_VM_CREATE): as->space.vm_id = 1; break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM):
        as->option.value = as->option.param == I915_CONTEXT_PARAM_GTT_SIZE ? ADDRESS_BYTES : 0;
        break;
    }
    return 0;
}
