/* Continues a list of tokens with a language model's bundle, and prints each new token as it comes.

       cubepy player c cubepy
       cc -O2 -Icubepy generate.c cubepy/{bundle,file,inflate,player,spirv,vulkan,vulkan_device}.c -ldl -o generate
       ./generate chat.cube 20 504 3575 282 4649 314

   The bundle's "tokenizer" metadata is a tokenizer.json, from which a tokenizer library turns text into such lists. */

#include <stdio.h>
#include <stdlib.h>

#include "cubepy.h"

/* Puts `length` tokens in the cache from position `start` on, and gives the token that follows them, or -1. */
static int32_t advance(cubepy_model *model, const int32_t *tokens, int length, int32_t start, cubepy_error *error) {
    /* Temperature, top-k, top-p, min-p, repetition penalty, and a new random number in [0, 1) for each call.
       A temperature of 0 takes the likeliest token. */
    float sampling[] = {0, 0, 1, 0, 1, 0};
    uint32_t shape[] = {1, (uint32_t)length};
    int32_t token;
    if (cubepy_set_entry(model, length > 1 ? "prompt" : "step", error) ||
        cubepy_set_shape(model, "tokens", shape, 2, error) ||
        cubepy_set_input(model, "tokens", tokens, shape[1] * sizeof *tokens, error) ||
        cubepy_set_input(model, "start", &start, sizeof start, error) ||
        cubepy_set_input(model, "sampling", sampling, sizeof sampling, error) || cubepy_run(model, error) ||
        cubepy_get_output(model, "token", &token, sizeof token, error))
        return -1;
    return token;
}

static int is_stop(const cubepy_model *model, int32_t token) {
    const char *listed = cubepy_metadata(model, "stop_tokens");
    for (int stop, used; listed && sscanf(listed, "%d%n", &stop, &used) == 1; listed += used)
        if (stop == token) return 1;
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 4) return fputs("usage: generate BUNDLE MAX_TOKENS TOKEN...\n", stderr), 2;
    int32_t length = argc - 3, prompt[length], token = 0;
    for (int32_t k = 0; k < length; k++) prompt[k] = atoi(argv[k + 3]);

    cubepy_error error;
    cubepy_model *model = cubepy_load_file(argv[1], cubepy_vulkan(), NULL, 0, &error);
    if (!model || cubepy_set_entry(model, "prompt", &error)) token = -1;
    int32_t chunk = token < 0 ? 0 : (int32_t)cubepy_input(model, 0)->shape[1]; /* a dim starts at its largest */
    for (int32_t start = 0; start < length && token >= 0; start += chunk)
        token = advance(model, prompt + start, length - start < chunk ? length - start : chunk, start, &error);

    for (int left = atoi(argv[2]); left > 0 && token >= 0 && !is_stop(model, token);) {
        printf("%d ", token);
        fflush(stdout);
        if (--left) token = advance(model, &token, 1, length++, &error);
    }
    putchar('\n');
    if (token < 0) fprintf(stderr, "%s\n", error.status ? error.message : "the model's logits are not finite");
    cubepy_free(model);
    return token < 0;
}
