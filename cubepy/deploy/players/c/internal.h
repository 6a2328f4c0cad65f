/* What the player's files share: a bundle once it has been checked, and the protocol of a driver. */

#ifndef CUBEPY_INTERNAL_H
#define CUBEPY_INTERNAL_H

#include <stdbool.h>

#include "cubepy.h"

enum { ALIGNMENT = 256, MAX_BINDINGS = 32, MAX_SCALAR_BYTES = 128, DEVICE_NAME_BYTES = 256 };
enum { MAX_RANK = 32, MAX_CUBES_PER_AXIS = 65535, PIECE_BYTES = 1 << 20, SEED_BYTES = 16 };
enum { FAULT_BUFFER = 0, FAULT_BYTES = 64, CUT_LOOPS_WORD = 15 };
enum { FEATURE_F16 = 1, FEATURE_PLANES = 2 };
typedef enum { SPIRV, WGSL, LANGUAGES } Language;

typedef struct {
    const uint8_t *data;
    uint32_t size;
} Blob;

/* A part of the source, which can be read only while the model loads. */
typedef struct {
    uint64_t offset;
    uint32_t size;
} Extent;

typedef struct {
    const char *key, *text;
} Note;

typedef enum { SCRATCH, WEIGHT, STATE, RANDOM_STATE } Kind;

typedef struct {
    uint32_t size;
    Kind kind;
    Extent start;        /* zeros follow */
    const uint8_t *kept; /* if not NULL, it stands for the source's bytes */
} Buffer;

typedef struct {
    const char *entry_point; /* NULL if the kernel is not there in this language */
    uint32_t size;
    Extent deflated;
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

/* clang-format off */
typedef enum {
    SIZE_CONSTANT, SIZE_DIM, SIZE_ADD, SIZE_MULTIPLY, SIZE_FLOOR_DIVIDE, SIZE_LEAST, SIZE_GREATEST, SIZE_LESS,
    SIZE_BIT_LENGTH, SIZE_POWER_OF_TWO
} Operation;
/* clang-format on */

typedef struct {
    Operation operation;
    uint32_t left, right;
} Expression;

typedef struct {
    cubepy_tensor tensor;
    uint32_t *shape;         /* the tensor's */
    const cubepy_dim **dims; /* likewise */
    uint32_t buffer, *axes;  /* an expression for each axis */
    size_t room;             /* the most bytes that it can take, in whole words */
} Port;

typedef struct {
    uint32_t count;
    Port *ports;
} Ports;

/* Between the start of a buffer and an offset in the driver's `upload` or `download`. */
typedef struct {
    uint32_t buffer;
    size_t staged, size;
} Copy;

typedef struct {
    uint32_t kernel;
    uint32_t cubes, stated_work; /* expressions */
    uint32_t *buffers; /* and then FAULT_BUFFER, for a kernel that `cubepy_watch_loops` gives another binding */
    const uint8_t *scalars;
    size_t number;          /* among the steps of all plans */
    uint32_t columns, rows; /* in this run; 0 if it is skipped */
    double work;            /* in this run, as an estimate of flops */
} Step;

typedef struct Plan {
    struct Plan *next; /* through all entries */
    size_t number;     /* likewise */
    uint32_t batch_size, expression_count, guard_count, word_count, step_count;
    Expression *expressions;
    uint32_t *guards, *words;
    Ports inputs, outputs;
    Step *steps;
    Copy *uploads;   /* the inputs, and then the size words */
    Copy *downloads; /* the outputs, and then the faults */
    int64_t *values; /* of the expressions, in this run */
    uint32_t *last_sizes;
    uint32_t recorded; /* how many submissions the driver has kept; made 0 whenever the sizes change */
} Plan;

/* What the app has given for one of an entry's inputs. */
typedef struct {
    const cubepy_tensor *tensor; /* a plan's, or `own` */
    cubepy_tensor own;
    uint32_t shape[MAX_RANK];
    size_t staged, room;
    bool is_set;
} Input;

typedef struct {
    const char *name;
    uint32_t dim_count, plan_count;
    cubepy_dim *dims;
    uint32_t *sizes;    /* of the dims, in this run */
    Plan *plans, *plan; /* the latter ran last, or has the batch size that was set since */
    Input *inputs;
} Entry;

/* Blocks that are freed together. */
typedef union Arena {
    union Arena *next;
    uint64_t alignment;
} Arena;

/* A source is read once for its checksum, and again for its contents. Unless it is steady, each piece must give the
   same sum both times. */
typedef struct {
    cubepy_source app;
    bool is_steady;
    uint32_t *sums; /* of all before each piece */
    uint8_t *piece;
    uint64_t start, end; /* of `piece`, in the file */
} Source;

typedef struct {
    Arena *arena;
    Source *source; /* while the model loads */
    uint32_t note_count, buffer_count, kernel_count, entry_count;
    Note *notes;
    Buffer *buffers;
    Kernel *kernels;
    Entry *entries;
    Plan *plans;                         /* the first of all */
    size_t plan_count, step_count;       /* of all entries */
    size_t upload_bytes, download_bytes; /* the download starts with the fault buffer's first FAULT_BYTES */
    bool has_state;
    Buffer *random_state; /* or NULL */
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

/* Why buffers get their data. Zeros follow it, except in seeding. */
typedef enum { LOADING, RESETTING, SEEDING } Filling;

/* The state starts as zeros, and is closed even if it failed to open. `error` is never NULL. */
struct cubepy_driver {
    size_t state_bytes;
    bool (*open)(Gpu *gpu, Bundle *bundle, cubepy_error *error);
    bool (*fill)(Gpu *gpu, const Bundle *bundle, Filling filling, cubepy_error *error);
    /* Zero the fault buffer, make the uploads, take the steps, and make the downloads. */
    bool (*run)(Gpu *gpu, const Bundle *bundle, Plan *plan, cubepy_error *error);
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
bool cubepy_malformed(cubepy_error *error, const char *problem);
/* The caller's error, cleared, or else the spare. */
cubepy_error *cubepy_begin(cubepy_error *error, cubepy_error *spare);
bool cubepy_is_given(const void *pointer, const char *what, cubepy_error *error);

bool cubepy_read_bundle(Bundle *bundle, cubepy_error *error);
/* A piece of what the buffer starts with. */
bool cubepy_read_data(const Bundle *bundle, const Buffer *buffer, uint32_t offset, uint8_t *data, uint32_t size,
                      cubepy_error *error);
/* A tensor's bytes, or just more than any buffer holds. */
size_t cubepy_bytes(cubepy_dtype dtype, const uint32_t *shape, uint32_t rank);
void cubepy_free_bundle(Bundle *bundle);
/* Zeros that live as long as the bundle. */
void *cubepy_allocate(Bundle *bundle, size_t count, size_t size, cubepy_error *error);
/* A kernel's code with a NUL after it, for the caller to free. */
char *cubepy_code(const Bundle *bundle, const Kernel *kernel, Language language, cubepy_error *error);
bool cubepy_fits(const Bundle *bundle, const Limits *limits, const char *device, cubepy_error *error);
/* Where the submission that starts with `first` must end, so that no watchdog resets the GPU. */
const Step *cubepy_submission_end(const Gpu *gpu, const Plan *plan, const Step *first);
/* Old releases of Mesa's llvmpipe cut long loops short. On llvmpipe, and nowhere else, this has each kernel with a
   loop end with the test that the bundle format's page defines. That may take one more binding. */
bool cubepy_watch_loops(Bundle *bundle, const char *device, Watcher *watcher, cubepy_error *error);

/* `earlier` is the checksum of all that came before, or 0. */
uint32_t cubepy_crc32(uint32_t earlier, const uint8_t *data, size_t size);
/* Whether `input` starts with a raw DEFLATE stream of exactly `size` bytes. */
bool cubepy_inflate(Blob input, uint8_t *output, size_t size);
#if defined __GNUC__ && !defined _WIN32
#pragma GCC visibility pop
#endif

static inline uint32_t word_at(const uint8_t *at) {
    return at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

static inline void put_word(uint8_t *at, uint32_t word) {
    for (int k = 0; k < 4; k++) at[k] = (uint8_t)(word >> 8 * k);
}

static inline int64_t constant_of(const Expression *expression) {
    uint64_t bits = expression->left | (uint64_t)expression->right << 32;
    return bits > INT64_MAX ? -(int64_t)~bits - 1 : (int64_t)bits;
}

static inline bool is_filled(const Buffer *buffer, Filling filling) {
    return filling == LOADING || buffer->kind == (filling == RESETTING ? STATE : RANDOM_STATE);
}

static inline uint32_t lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }

/* Copies on a GPU move whole words. */
static inline size_t in_whole_words(size_t size) { return (size + 3) & ~(size_t)3; }

#endif
