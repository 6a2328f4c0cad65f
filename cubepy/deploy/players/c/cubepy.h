/* The cubepy player: runs a bundle from `cubepy export` on a GPU.

       cubepy_error error;
       cubepy_model *model = cubepy_load_file("model.cube", cubepy_vulkan(), NULL, 0, &error);
       if (!model || cubepy_set_input(model, "x", image, sizeof image, &error) || cubepy_run(model, &error) ||
           cubepy_get_output(model, "output", logits, sizeof logits, &error))
           puts(error.message);
       cubepy_free(model);

   A function that can fail fills `error`, unless that is NULL. None aborts, and only loading allocates.
   But wgpu-native, under `cubepy_webgpu`, allocates in each run, and can end the process if its device is lost.
   One thread at a time may use a model. Models share nothing. */

#ifndef CUBEPY_H
#define CUBEPY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The newest format of bundle that this player opens. */
#define CUBEPY_FORMAT 2

typedef enum cubepy_status {
    CUBEPY_OK = 0,
    CUBEPY_BAD_ARGUMENT = 1,
    CUBEPY_BAD_BUNDLE = 2,   /* not a bundle, truncated or altered */
    CUBEPY_NEWER_BUNDLE = 3, /* it needs a later player */
    CUBEPY_UNSUPPORTED = 4,  /* there is no GPU, it lacks what a kernel needs, or its driver cut a loop short */
    CUBEPY_OUT_OF_MEMORY = 5,
    CUBEPY_DEVICE_FAILED = 6, /* free the model, and load it again */
    CUBEPY_KERNEL_FAULT = 7   /* an index was out of range or an assertion failed; reset any state, and carry on */
} cubepy_status;

typedef struct cubepy_error {
    cubepy_status status;
    char message[512];
} cubepy_error;

/* A bool is one byte, 0 or 1. */
typedef enum cubepy_dtype {
    CUBEPY_BOOL = 0,
    CUBEPY_I8 = 1,
    CUBEPY_U8 = 2,
    CUBEPY_I32 = 3,
    CUBEPY_U32 = 4,
    CUBEPY_F16 = 5,
    CUBEPY_BF16 = 6,
    CUBEPY_F32 = 7
} cubepy_dtype;

/* A size that may change from run to run. */
typedef struct cubepy_dim {
    const char *name;
    uint32_t min, max, multiple_of;
} cubepy_dim;

/* An input or an output. Its elements are contiguous, in row-major order. */
typedef struct cubepy_tensor {
    const char *name;
    cubepy_dtype dtype;
    uint32_t rank;
    const uint32_t *shape;
    size_t size;                   /* in bytes */
    const cubepy_dim *const *dims; /* for each axis, the dim that it is, or NULL */
} cubepy_tensor;

/* A bundle that is read in pieces, such as an app's asset. `read` gives 0 once it has filled `data`. */
typedef struct cubepy_source {
    uint64_t size;
    int (*read)(void *context, uint64_t offset, void *data, size_t size);
    void *context;
} cubepy_source;

typedef struct cubepy_driver cubepy_driver;
typedef struct cubepy_model cubepy_model;

/* Each exists if its source file was compiled in. Vulkan's loader is opened when a model is loaded. */
const cubepy_driver *cubepy_vulkan(void);
const cubepy_driver *cubepy_webgpu(void);

/* Checks the bundle, compiles its kernels and uploads its weights. NULL if that fails.
   `bytes` needs no alignment, and can be freed as soon as this returns. */
cubepy_model *cubepy_load(const void *bytes, size_t size, const cubepy_driver *driver, cubepy_error *error);
void cubepy_free(cubepy_model *model);

/* As `cubepy_load`, but quicker if `cache` holds what `cubepy_cache` gave for this bundle before. It can be NULL, and
   is ignored if it is damaged or from another GPU or driver. */
cubepy_model *cubepy_load_cached(const void *bytes, size_t size, const cubepy_driver *driver, const void *cache,
                                 size_t cache_size, cubepy_error *error);
/* As `cubepy_load_cached`, but they hold only a few MB of the bundle at a time. They read it twice: to check it, and to
   upload it. Neither needs it after it returns. The path is UTF-8 on Windows too. */
cubepy_model *cubepy_load_file(const char *path, const cubepy_driver *driver, const void *cache, size_t cache_size,
                               cubepy_error *error);
cubepy_model *cubepy_load_source(const cubepy_source *source, const cubepy_driver *driver, const void *cache,
                                 size_t cache_size, cubepy_error *error);
/* The compiled kernels of a model whose loader took a `cache`, for the app to save. They live as long as the model.
   NULL, with a size of 0, where there are none, as on WebGPU. */
const void *cubepy_cache(const cubepy_model *model, size_t *size);

/* What these return lives as long as the model. Each gives NULL or 0 for an index or a key that it does not have.
   Ask for an input again after its shape is set. Ask for an output after the run: until then, axes that vary are 0. */
const char *cubepy_entry(const cubepy_model *model, size_t index);
const cubepy_tensor *cubepy_input(const cubepy_model *model, size_t index);
const cubepy_tensor *cubepy_output(const cubepy_model *model, size_t index);
uint32_t cubepy_batch_size(const cubepy_model *model, size_t index);
const char *cubepy_metadata(const cubepy_model *model, const char *key);
const char *cubepy_device_name(const cubepy_model *model);

/* Inputs, outputs, batch sizes and runs are those of the current entry, which at first is number 0. A bundle of one
   function has one entry, named "". Each entry keeps its inputs, but a change drops the last run's outputs. */
cubepy_status cubepy_set_entry(cubepy_model *model, const char *name, cubepy_error *error);

/* An entry starts with batch size number 0. A change gives new shapes, and every input must be set again. */
cubepy_status cubepy_set_batch_size(cubepy_model *model, uint32_t batch_size, cubepy_error *error);
/* An input starts with each dim at its largest. After a change of shape, it must be set again. */
cubepy_status cubepy_set_shape(cubepy_model *model, const char *name, const uint32_t *shape, uint32_t rank,
                               cubepy_error *error);

/* Copies the input, which then holds for all later runs. `size` must be the tensor's. */
cubepy_status cubepy_set_input(cubepy_model *model, const char *name, const void *data, size_t size,
                               cubepy_error *error);
/* Returns when the outputs are ready. */
cubepy_status cubepy_run(cubepy_model *model, cubepy_error *error);
cubepy_status cubepy_get_output(const cubepy_model *model, const char *name, void *data, size_t size,
                                cubepy_error *error);

/* Puts the state back as it was at export. It leaves the random numbers alone. */
cubepy_status cubepy_reset(cubepy_model *model, cubepy_error *error);
/* Later runs draw what they would after `cb.seed(seed)` in Python. */
cubepy_status cubepy_seed(cubepy_model *model, uint64_t seed, cubepy_error *error);

#ifdef __cplusplus
}
#endif

#endif
