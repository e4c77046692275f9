/* What the test programs share. It compiles as C and as C++. */
#include <nrt/nrt.h>
#include <nrt/nrt_experimental.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK(call)                                                                \
    do {                                                                        \
        NRT_STATUS status = call;                                               \
        if (status != NRT_SUCCESS) {                                            \
            fprintf(stderr, "%s gave %s\n", #call, nrt_get_status_as_str(status)); \
            exit(-1);                                                           \
        }                                                                       \
    } while (0)

static inline void *slurp(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    void *data = malloc(*size = (size_t)ftell(file));
    rewind(file);
    if (fread(data, 1, *size, file) != *size) exit(2);
    fclose(file);
    return data;
}

/* Run a model that has one input and one output, and return the output's bytes. */
static inline void *execute(nrt_model_t *model, int core, const void *input, size_t *size) {
    nrt_tensor_info_array_t *infos;
    nrt_tensor_set_t *sets[2];
    nrt_tensor_t *tensors[2];
    OK(nrt_get_model_tensor_info(model, &infos));
    for (uint64_t i = 0; i < infos->tensor_count; i++) {
        nrt_tensor_info_t *info = &infos->tensor_array[i];
        OK(nrt_allocate_tensor_set(&sets[info->usage]));
        OK(nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, core, info->size, info->name, &tensors[info->usage]));
        OK(nrt_add_tensor_to_tensor_set(sets[info->usage], info->name, tensors[info->usage]));
    }
    OK(nrt_tensor_write(tensors[0], input, 0, nrt_tensor_get_size(tensors[0])));
    OK(nrt_execute(model, sets[0], sets[1]));
    void *output = malloc(*size = nrt_tensor_get_size(tensors[1]));
    OK(nrt_tensor_read(tensors[1], output, 0, *size));
    for (int i = 0; i < 2; i++) {
        nrt_tensor_free(&tensors[i]);
        nrt_destroy_tensor_set(&sets[i]);
    }
    OK(nrt_free_model_tensor_info(infos));
    return output;
}
