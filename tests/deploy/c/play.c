/* Drives the C player, for tests and benchmarks:  play DRIVER COMMAND...

   The commands are `load FILE` (from its bytes), `open FILE` (from its path), `cached FILE CACHE` (which rewrites the
   cache), `fickle FILE GOOD_READS`, `entry NAME`, `batch SIZE`, `shape NAME 2,3`, `set NAME FILE`, `run`,
   `get NAME FILE`, `axes NAME` (of an output), `reset`, `seed N`, `describe KEY`, `entries`, `time RUNS`,
   `vary RUNS FEWER`, `starve N` and `memory` (the peak, in KiB). Each prints one line, which starts with `=` and its
   status. Files hold tensors' raw bytes. */

#define _POSIX_C_SOURCE 200112L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cubepy.h"

static cubepy_model *model;
static cubepy_error error;

/* The player's only way to allocate. `starve N` makes the N-th call from then on fail,
   and prints how many there have been since the last `starve`. */
static long callocs, failing;
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) { return ++callocs == failing ? NULL : __real_calloc(count, size); }

/* One byte into its block, so that nothing in it is aligned. */
static char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) exit(2);
    char *block = malloc((*size = (size_t)ftell(file)) + 1);
    rewind(file);
    if (fread(block + 1, 1, *size, file) != *size) exit(2);
    fclose(file);
    return block + 1;
}

/* A source whose reads, from number `reads_left` on, fail or give other bytes. */
static long reads_left;
static int read_badly(void *bytes, uint64_t offset, void *data, size_t size) {
    if (--reads_left >= 0) return !memcpy(data, (char *)bytes + offset, size);
    memset(data, 1, size);
    return getenv("READS_FAIL") != NULL;
}

static cubepy_tensor output_named(const char *name) {
    for (size_t k = 0; cubepy_output(model, k); k++)
        if (!strcmp(cubepy_output(model, k)->name, name)) return *cubepy_output(model, k);
    return (cubepy_tensor){0};
}

static void set_shape(const char *name, char *axes) {
    uint32_t shape[64], rank = 0;
    for (char *axis = strtok(axes, ","); axis; axis = strtok(NULL, ",")) shape[rank++] = (uint32_t)atoll(axis);
    cubepy_set_shape(model, name, shape, rank, &error);
}

static void print_axes(cubepy_tensor tensor) {
    printf("= 0 ");
    for (uint32_t axis = 0; axis < tensor.rank; axis++) printf("%lu ", (unsigned long)tensor.shape[axis]);
    printf("\n");
}

static void print_entries(void) {
    printf("= 0");
    for (size_t k = 0; cubepy_entry(model, k); k++) printf(" %s", cubepy_entry(model, k));
    printf("\n");
}

/* Not from getrusage, whose peak starts at the parent's. */
static void note_peak_memory(void) {
    FILE *file = fopen("/proc/self/status", "r");
    for (char line[256]; fgets(line, sizeof line, file);) sscanf(line, "VmHWM: %20s", error.message);
    fclose(file);
}

static void get(const char *name, const char *path) {
    size_t size = output_named(name).size;
    char *data = malloc(size + 1);
    if (!cubepy_get_output(model, name, data, size, &error)) {
        FILE *file = fopen(path, "wb");
        if (!file || fwrite(data, 1, size, file) != size || fclose(file)) exit(2);
    }
    free(data);
}

static void print_tensors(const cubepy_tensor *(*tensor_at)(const cubepy_model *, size_t)) {
    const cubepy_tensor *tensor;
    for (size_t k = 0; (tensor = tensor_at(model, k)); k++) {
        printf(" %s:%d", tensor->name, (int)tensor->dtype);
        for (uint32_t axis = 0; axis < tensor->rank; axis++) {
            const cubepy_dim *dim = tensor->dims[axis];
            printf(",%lu", (unsigned long)tensor->shape[axis]);
            if (dim) printf("(%s %u %u %u)", dim->name, dim->min, dim->max, dim->multiple_of);
        }
    }
}

static void describe(const char *key) {
    const char *text = cubepy_metadata(model, key);
    printf("= 0 %s |", cubepy_device_name(model));
    for (size_t k = 0; cubepy_batch_size(model, k); k++) printf(" %lu", (unsigned long)cubepy_batch_size(model, k));
    print_tensors(cubepy_input);
    printf(" ->");
    print_tensors(cubepy_output);
    printf(" %s\n", text ? text : "none");
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* Each time includes the copies of the input that was set last, and of the first output. Every other run has the last
   axis of input 0 shorter by `fewer`. */
static void time_runs(int runs, uint32_t fewer, const char *name, const char *input, size_t size) {
    cubepy_tensor longer = *cubepy_input(model, 0);
    uint32_t shapes[2][32];
    for (int k = 0; k < 2; k++) memcpy(shapes[k], longer.shape, longer.rank * sizeof *longer.shape);
    if (fewer) shapes[1][longer.rank - 1] -= fewer;
    char *output = malloc(cubepy_run(model, NULL) ? 1 : cubepy_output(model, 0)->size);
    printf("= 0");
    while (runs--) {
        double start = milliseconds();
        if (fewer && !cubepy_set_shape(model, name, shapes[runs % 2], longer.rank, NULL))
            size = cubepy_input(model, 0)->size;
        if (cubepy_set_input(model, name, input, size, NULL) || cubepy_run(model, NULL) ||
            cubepy_get_output(model, cubepy_output(model, 0)->name, output, cubepy_output(model, 0)->size, NULL))
            exit(2);
        printf(" %.4f", milliseconds() - start);
    }
    printf("\n");
    free(output);
}

static const cubepy_driver *find_driver(const char *name) {
#ifdef HAS_WEBGPU
    if (!strcmp(name, "webgpu")) return cubepy_webgpu();
#endif
    return strcmp(name, "vulkan") ? NULL : cubepy_vulkan();
}

int main(int count, char **words) {
    char *input = NULL, *input_name = NULL;
    size_t input_size = 0, size;
    for (int k = 2; k < count; k++) {
        const char *command = words[k];
        error = (cubepy_error){CUBEPY_OK, ""};
        if (!strcmp(command, "load")) {
            char *bytes = read_file(words[++k], &size);
            cubepy_free(model);
            model = cubepy_load(bytes, size, find_driver(words[1]), &error);
            free(bytes - 1);
        } else if (!strcmp(command, "cached")) {
            size_t cache_size;
            char *bytes = read_file(words[++k], &size), *cache = read_file(words[++k], &cache_size);
            cubepy_free(model);
            model = cubepy_load_cached(bytes, size, find_driver(words[1]), cache, cache_size, &error);
            free(bytes - 1);
            free(cache - 1);
            const void *newer = cubepy_cache(model, &cache_size);
            FILE *file = fopen(words[k], "wb");
            if (!file || (newer && fwrite(newer, 1, cache_size, file) != cache_size) || fclose(file)) exit(2);
        } else if (!strcmp(command, "open")) {
            cubepy_free(model);
            model = cubepy_load_file(words[++k], find_driver(words[1]), NULL, 0, &error);
        } else if (!strcmp(command, "fickle")) {
            char *bytes = read_file(words[++k], &size);
            reads_left = atol(words[++k]);
            cubepy_free(model);
            cubepy_source source = {size, read_badly, bytes};
            model = cubepy_load_source(&source, find_driver(words[1]), NULL, 0, &error);
            free(bytes - 1);
        } else if (!strcmp(command, "entry")) {
            cubepy_set_entry(model, words[++k], &error);
        } else if (!strcmp(command, "shape")) {
            set_shape(words[k + 1], words[k + 2]);
            k += 2;
        } else if (!strcmp(command, "reset")) {
            cubepy_reset(model, &error);
        } else if (!strcmp(command, "seed")) {
            cubepy_seed(model, strtoull(words[++k], NULL, 10), &error);
        } else if (!strcmp(command, "memory")) {
            note_peak_memory();
        } else if (!strcmp(command, "axes")) {
            print_axes(output_named(words[++k]));
            continue;
        } else if (!strcmp(command, "entries")) {
            print_entries();
            continue;
        } else if (!strcmp(command, "batch")) {
            cubepy_set_batch_size(model, (uint32_t)atoi(words[++k]), &error);
        } else if (!strcmp(command, "set")) {
            if (input) free(input - 1);
            input_name = words[++k];
            input = read_file(words[++k], &input_size);
            cubepy_set_input(model, input_name, input, input_size, &error);
        } else if (!strcmp(command, "run")) {
            cubepy_run(model, &error);
        } else if (!strcmp(command, "get")) {
            get(words[k + 1], words[k + 2]);
            k += 2;
        } else if (!strcmp(command, "describe")) {
            describe(words[++k]);
            continue;
        } else if (!strcmp(command, "time")) {
            time_runs(atoi(words[++k]), 0, input_name, input, input_size);
            continue;
        } else if (!strcmp(command, "vary")) {
            time_runs(atoi(words[k + 1]), (uint32_t)atoi(words[k + 2]), input_name, input, input_size);
            k += 2;
            continue;
        } else if (!strcmp(command, "starve")) {
            snprintf(error.message, sizeof error.message, "%ld", callocs);
            callocs = 0;
            failing = atol(words[++k]);
        } else {
            return 2;
        }
        for (char *at = error.message; (at = strchr(at, '\n'));) *at = ' ';
        printf("= %d %s\n", (int)error.status, error.message);
        fflush(stdout);
    }
    if (input) free(input - 1);
    cubepy_free(model);
    return 0;
}
