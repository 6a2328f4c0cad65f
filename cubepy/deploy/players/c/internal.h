/* What the player's files share: a bundle once it has been checked, and the protocol of a driver. */

#ifndef CUBEPY_INTERNAL_H
#define CUBEPY_INTERNAL_H

#include <stdbool.h>

#include "cubepy.h"

enum { ALIGNMENT = 256, MAX_BINDINGS = 32, MAX_SCALAR_BYTES = 128, DEVICE_NAME_BYTES = 256 };
enum { FAULT_BUFFER = 0, FAULT_BYTES = 64, CUT_LOOPS_WORD = 15 };
enum { FEATURE_F16 = 1, FEATURE_PLANES = 2 };
typedef enum { SPIRV, WGSL, LANGUAGES } Language;

/* A part of the caller's bytes, and so valid only while the model loads. */
typedef struct {
    const uint8_t *data;
    uint32_t size;
} Blob;

typedef struct {
    const char *key, *text;
} Note;

typedef struct {
    uint32_t size;
    Blob start; /* zeros follow */
} Buffer;

typedef struct {
    const char *entry_point; /* NULL if the kernel is not there in this language */
    uint32_t size;
    Blob deflated;
    const char *watched; /* if not NULL, it replaces the file's code, and `size` is its own */
} Code;

typedef struct {
    const char *name;
    uint32_t features, units, shared_bytes, scalar_bytes;
    uint32_t binding_count, written; /* a bit for each binding */
    uint32_t fault_count;
    const char **faults;
    Code codes[LANGUAGES];
} Kernel;

typedef struct {
    cubepy_tensor tensor;
    uint32_t buffer;
    size_t staged; /* its offset in the driver's `upload` or `download` */
    bool is_set;
} Port;

typedef struct {
    uint32_t count;
    Port *ports;
} Ports;

typedef struct {
    uint32_t kernel, columns, rows;
    uint32_t *buffers; /* and then FAULT_BUFFER, for a kernel that `cubepy_watch_loops` gives another binding */
    const uint8_t *scalars;
    double work; /* in flops, as an estimate */
} Step;

typedef struct {
    uint32_t batch_size, step_count;
    Ports inputs, outputs;
    Step *steps;
} Plan;

/* Blocks that are freed together. */
typedef union Arena {
    union Arena *next;
    uint64_t alignment;
} Arena;

typedef struct {
    Arena *arena;
    uint32_t note_count, buffer_count, kernel_count, plan_count;
    Note *notes;
    Buffer *buffers;
    Kernel *kernels;
    Plan *plans;
    size_t step_count;                   /* of all plans */
    size_t upload_bytes, download_bytes; /* the download starts with the fault buffer's first FAULT_BYTES */
} Bundle;

typedef struct {
    uint32_t features, units, shared_bytes, bindings;
    uint64_t buffer_bytes;
} Limits;

/* How each driver's own state begins. */
typedef struct {
    char name[DEVICE_NAME_BYTES];
    uint8_t *upload, *download;
    bool is_discrete;
    const Blob *old_cache; /* while it opens, if the app keeps one */
    Blob cache;
} Gpu;

/* The state starts as zeros, and is closed even if it failed to open. `error` is never NULL. */
struct cubepy_driver {
    size_t state_bytes;
    bool (*open)(Gpu *gpu, Bundle *bundle, cubepy_error *error);
    /* Zero the fault buffer, upload the inputs, take the steps, and download the faults and the outputs. */
    bool (*run)(Gpu *gpu, const Bundle *bundle, uint32_t plan, cubepy_error *error);
    void (*close)(Gpu *gpu, const Bundle *bundle);
};

/* Where a kernel finds the fault buffer, whether it has that already, and what it stores there if a loop was cut. */
typedef struct {
    uint32_t binding, token;
    bool is_bound;
} Watch;

/* If `code` has a loop, sets `watched` and `size` in `result` to code that notices a cut. False if it cannot. */
typedef bool Watcher(Bundle *bundle, const char *code, Watch watch, Code *result, cubepy_error *error);

#if defined __GNUC__ && !defined _WIN32
#pragma GCC visibility push(hidden)
__attribute__((format(printf, 3, 4)))
#endif
/* Always false. Only the first failure is kept, since later ones follow from it. */
bool cubepy_fail(cubepy_error *error, cubepy_status status, const char *format, ...);

bool cubepy_read_bundle(Bundle *bundle, const uint8_t *file, size_t size, cubepy_error *error);
void cubepy_free_bundle(Bundle *bundle);
/* Zeros that live as long as the bundle. */
void *cubepy_allocate(Bundle *bundle, size_t count, size_t size, cubepy_error *error);
/* A kernel's code with a NUL after it, for the caller to free. */
char *cubepy_code(const Kernel *kernel, Language language, cubepy_error *error);
bool cubepy_fits(const Bundle *bundle, const Limits *limits, const char *device, cubepy_error *error);
/* Where the submission that starts with `first` must end, so that no watchdog resets the GPU. */
const Step *cubepy_submission_end(const Gpu *gpu, const Plan *plan, const Step *first);
/* Old releases of Mesa's llvmpipe cut long loops short. On llvmpipe, and nowhere else, this has each kernel with a
   loop end with the test that the bundle format's page defines. That may take one more binding. */
bool cubepy_watch_loops(Bundle *bundle, const char *device, Watcher *watcher, cubepy_error *error);

uint32_t cubepy_crc32(const uint8_t *data, size_t size);
/* Whether `input` starts with a raw DEFLATE stream of exactly `size` bytes. */
bool cubepy_inflate(Blob input, uint8_t *output, size_t size);
#if defined __GNUC__ && !defined _WIN32
#pragma GCC visibility pop
#endif

static inline uint32_t word_at(const uint8_t *at) {
    return at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

static inline uint32_t lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }

/* Copies on a GPU move whole words. */
static inline size_t in_whole_words(size_t size) { return (size + 3) & ~(size_t)3; }

#endif
