/* From the shapes of an entry's inputs to a plan whose every size is known and checked. Only player.c includes it. */

#ifndef CUBEPY_SIZES_H
#define CUBEPY_SIZES_H

#include <string.h>

#include "internal.h"

static bool product_fits(int64_t a, int64_t b) {
    if (!a || !b) return true;
    if (a > 0) return b > 0 ? a <= INT64_MAX / b : b >= INT64_MIN / a;
    return b > 0 ? a >= INT64_MIN / b : b >= INT64_MAX / a;
}

/* Gives the problem, or NULL if there is a result. */
static const char *apply(Operation operation, int64_t a, int64_t b, int64_t *result) {
    switch (operation) {
    case SIZE_ADD:
        if (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b) return "a size overflows";
        *result = a + b;
        break;
    case SIZE_MULTIPLY:
        if (!product_fits(a, b)) return "a size overflows";
        *result = a * b;
        break;
    case SIZE_FLOOR_DIVIDE:
        if (b <= 0) return "a size is divided by a number that is not positive";
        *result = a / b - (a % b < 0);
        break;
    case SIZE_LEAST: *result = a < b ? a : b; break;
    case SIZE_GREATEST: *result = a > b ? a : b; break;
    case SIZE_LESS: *result = a < b; break;
    case SIZE_BIT_LENGTH:
        if (a < 0) return "an operand is out of range";
        for (*result = 0; a; a >>= 1) ++*result;
        break;
    default:
        if (a < 0 || a > 62) return "an operand is out of range";
        *result = (int64_t)1 << a;
    }
    return NULL;
}

static bool evaluate(const Entry *entry, const Plan *plan, uint32_t first, uint32_t end, cubepy_error *error) {
    for (uint32_t k = first; k < end; k++) {
        const Expression *each = &plan->expressions[k];
        int64_t *values = plan->values;
        const char *problem;
        if (each->operation == SIZE_CONSTANT)
            values[k] = constant_of(each);
        else if (each->operation == SIZE_DIM)
            values[k] = entry->sizes[each->left];
        else if ((problem = apply(each->operation, values[each->left], values[each->right], &values[k])))
            return cubepy_malformed(error, problem);
    }
    return true;
}

/* The first of the port's fixed axes that `shape` contradicts, or else its rank. */
static uint32_t first_misfit(const Port *port, const uint32_t *shape) {
    uint32_t axis = 0;
    while (axis < port->tensor.rank && (port->dims[axis] || port->shape[axis] == shape[axis])) axis++;
    return axis;
}

static bool is_within_bounds(const Port *port, const uint32_t *shape, cubepy_error *error) {
    for (uint32_t axis = 0; axis < port->tensor.rank; axis++) {
        const cubepy_dim *dim = port->dims[axis];
        unsigned long size = shape[axis];
        if (dim && (size < dim->min || size > dim->max))
            return cubepy_fail(error, CUBEPY_BAD_ARGUMENT,
                               "dim `%s` must be from %lu to %lu, and axis %lu of input `%s` is %lu", dim->name,
                               (unsigned long)dim->min, (unsigned long)dim->max, (unsigned long)axis, port->tensor.name,
                               size);
        if (dim && size % dim->multiple_of)
            return cubepy_fail(error, CUBEPY_BAD_ARGUMENT,
                               "dim `%s` must be a multiple of %lu, and axis %lu of input `%s` is %lu", dim->name,
                               (unsigned long)dim->multiple_of, (unsigned long)axis, port->tensor.name, size);
    }
    return true;
}

/* Whether some plan takes that shape for input `number`, whatever the other inputs are. */
static bool takes_shape(const Entry *entry, uint32_t number, const uint32_t *shape, cubepy_error *error) {
    const Port *nearest = &entry->plans->inputs.ports[number];
    for (const Plan *plan = entry->plans; plan < entry->plans + entry->plan_count; plan++)
        if (first_misfit(&plan->inputs.ports[number], shape) > first_misfit(nearest, shape))
            nearest = &plan->inputs.ports[number];
    uint32_t axis = first_misfit(nearest, shape);
    if (axis == nearest->tensor.rank) return is_within_bounds(nearest, shape, error);
    return cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "axis %lu of input `%s` was exported as %lu, not %lu",
                       (unsigned long)axis, nearest->tensor.name, (unsigned long)nearest->shape[axis],
                       (unsigned long)shape[axis]);
}

static bool has_fixed_axes(const Entry *entry, const Plan *plan) {
    for (uint32_t k = 0; k < plan->inputs.count; k++)
        if (first_misfit(&plan->inputs.ports[k], entry->inputs[k].tensor->shape) < entry->inputs[k].tensor->rank)
            return false;
    return true;
}

static bool bind_dims(Entry *entry, const Plan *plan, cubepy_error *error) {
    const uint32_t unbound = UINT32_MAX;
    for (uint32_t k = 0; k < entry->dim_count; k++) entry->sizes[k] = unbound;
    for (uint32_t k = 0; k < plan->inputs.count; k++) {
        const Port *port = &plan->inputs.ports[k];
        const uint32_t *shape = entry->inputs[k].tensor->shape;
        if (!is_within_bounds(port, shape, error)) return false;
        for (uint32_t axis = 0; axis < port->tensor.rank; axis++) {
            if (!port->dims[axis]) continue;
            uint32_t *size = &entry->sizes[port->dims[axis] - entry->dims];
            if (*size != unbound && *size != shape[axis])
                return cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "dim `%s` is %lu, but axis %lu of input `%s` is %lu",
                                   port->dims[axis]->name, (unsigned long)*size, (unsigned long)axis, port->tensor.name,
                                   (unsigned long)shape[axis]);
            *size = shape[axis];
        }
    }
    return true;
}

/* Its expressions are then evaluated. Those after the last guard may be undefined where a guard fails. */
static Plan *choose_plan(Entry *entry, cubepy_error *error) {
    bool has_candidate = false;
    for (Plan *plan = entry->plans; plan < entry->plans + entry->plan_count; plan++) {
        if (!has_fixed_axes(entry, plan)) continue;
        has_candidate = true;
        uint32_t end = 0, passed = 0;
        for (uint32_t k = 0; k < plan->guard_count; k++)
            if (plan->guards[k] >= end) end = plan->guards[k] + 1;
        if (!bind_dims(entry, plan, error) || !evaluate(entry, plan, 0, end, error)) return NULL;
        while (passed < plan->guard_count && plan->values[plan->guards[passed]]) passed++;
        if (passed == plan->guard_count) return evaluate(entry, plan, end, plan->expression_count, error) ? plan : NULL;
    }
    cubepy_fail(error, CUBEPY_BAD_ARGUMENT, "%s",
                has_candidate ? "the bundle has no plan for these sizes" : "the inputs' batch sizes differ");
    return NULL;
}

/* An input keeps the shape that describes it. An output takes this run's. */
static bool size_port(const Bundle *bundle, const Plan *plan, Port *port, bool is_output, Copy *copy,
                      cubepy_error *error) {
    uint32_t shape[MAX_RANK];
    for (uint32_t axis = 0; axis < port->tensor.rank; axis++) {
        int64_t size = plan->values[port->axes[axis]];
        if (size < 0 || size > INT32_MAX) return cubepy_malformed(error, "an axis is out of range");
        shape[axis] = (uint32_t)size;
    }
    size_t size = cubepy_bytes(port->tensor.dtype, shape, port->tensor.rank);
    if (size > bundle->buffers[port->buffer].size) return cubepy_malformed(error, "a tensor is larger than its buffer");
    copy->size = in_whole_words(size);
    if (is_output) {
        memcpy(port->shape, shape, port->tensor.rank * sizeof *shape);
        port->tensor.size = size;
    }
    return true;
}

static bool size_step(const Bundle *bundle, const Plan *plan, Step *step, cubepy_error *error) {
    const Kernel *kernel = &bundle->kernels[step->kernel];
    int64_t cubes = plan->values[step->cubes], work = plan->values[step->stated_work];
    if (cubes < 0 || cubes > INT32_MAX) return cubepy_malformed(error, "a step's grid is out of range");
    if (work < 0) return cubepy_malformed(error, "a step's work is out of range");
    step->rows = (uint32_t)((cubes + MAX_CUBES_PER_AXIS - 1) / MAX_CUBES_PER_AXIS);
    step->columns = cubes ? (uint32_t)((cubes + step->rows - 1) / step->rows) : 0;
    /* Where the bundle is silent, a kernel with shared memory counts as a product. */
    double guess = (double)cubes * kernel->units * (kernel->shared_bytes ? 1 << 16 : 1 << 9);
    step->work = work && cubes ? (double)work : guess;
    return true;
}

/* Sets the plan's copies and grids, and stages its size words. */
static bool size_plan(const Bundle *bundle, const Entry *entry, Plan *plan, uint8_t *upload, cubepy_error *error) {
    for (uint32_t k = 0; k < plan->inputs.count; k++)
        if (!size_port(bundle, plan, &plan->inputs.ports[k], false, &plan->uploads[k], error)) return false;
    size_t end = FAULT_BYTES;
    for (uint32_t k = 0; k < plan->outputs.count; k++) {
        Copy *copy = &plan->downloads[k];
        if (!size_port(bundle, plan, &plan->outputs.ports[k], true, copy, error)) return false;
        if (copy->size > bundle->download_bytes - end)
            return cubepy_fail(error, CUBEPY_OUT_OF_MEMORY, "the bundle's outputs take more than 2 GiB");
        copy->staged = end;
        end += copy->size;
    }
    for (Step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (!size_step(bundle, plan, step, error)) return false;
    for (uint32_t k = 0; k < plan->word_count; k++)
        put_word(upload + plan->uploads[plan->inputs.count].staged + 4 * (size_t)k,
                 (uint32_t)plan->values[plan->words[k]]);
    size_t dim_bytes = entry->dim_count * sizeof *entry->sizes;
    if (memcmp(plan->last_sizes, entry->sizes, dim_bytes)) plan->recorded = 0;
    memcpy(plan->last_sizes, entry->sizes, dim_bytes);
    return true;
}

#endif
