/* Usage: statuses NEFF, for a model that looks up two int32 indices among 5 rows of 3. Prints each answer. */
#include <nrt/nrt_profile.h>
#include <nrt/nrt_version.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

#define SHOW(name, value) printf("%s=%ld\n", name, (long)(value))

static int init_in_child(void) {
    int status;
    fflush(stdout);
    if (fork() == 0) exit(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, NULL, NULL));
    wait(&status);
    return WEXITSTATUS(status);
}

int main(int argc, char **argv) {
    size_t size;
    void *neff = slurp(argv[argc - 1], &size);
    nrt_model_t *model;
    nrt_tensor_t *x, *y, *part, *found = NULL, *large[8];
    nrt_tensor_set_t *inputs, *outputs;
    nrt_tensor_info_array_t *infos;
    nrt_version_t version = {0};
    int32_t indices[2] = {4, 1};
    float row[3];

    OK(nrt_get_version(&version, 2 * sizeof(uint64_t)));
    SHOW("minor", version.rt_minor);
    SHOW("patch, which had no room", version.rt_patch);
    SHOW("before init", nrt_load(neff, size, -1, -1, &model));
    SHOW("forked before init", init_in_child());
    OK(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, "", ""));
    SHOW("forked after init", init_in_child());
    SHOW("cut NEFF", nrt_load(neff, size / 2, -1, -1, &model));
    SHOW("NULL result", nrt_load(neff, size, -1, -1, NULL));
    SHOW("too many cores", nrt_load(neff, size, 0, 1000, &model));
    OK(nrt_load(neff, size, -1, -1, &model));

    OK(nrt_get_model_tensor_info(model, &infos));
    nrt_tensor_info_t *info = &infos->tensor_array[1];
    SHOW("output", !strcmp(info->name, "output0") && info->dtype == NRT_DTYPE_FLOAT32 && info->ndim == 2);
    SHOW("columns", info->shape[1]);
    OK(nrt_free_model_tensor_info(infos));

    OK(nrt_allocate_tensor_set(&inputs));
    OK(nrt_allocate_tensor_set(&outputs));
    OK(nrt_tensor_allocate_empty(NULL, &x));
    OK(nrt_tensor_attach_buffer(x, indices, sizeof indices));
    SHOW("address", nrt_tensor_get_va(x) == indices);
    OK(nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, 0, 2 * sizeof row, NULL, &y));
    OK(nrt_add_tensor_to_tensor_set(outputs, "output0", y));
    SHOW("missing input", nrt_execute(model, inputs, outputs));
    SHOW("no such name", nrt_get_tensor_from_tensor_set(inputs, "input0", &found));
    OK(nrt_add_tensor_to_tensor_set(inputs, "input0", x));
    OK(nrt_get_tensor_from_tensor_set(inputs, "input0", &found));
    SHOW("same tensor", found == x);
    OK(nrt_profile_start(model, "profile.ntff"));
    OK(nrt_execute(model, inputs, outputs));
    OK(nrt_profile_stop("profile.ntff"));
    OK(nrt_tensor_allocate_slice(y, sizeof row, sizeof row, "second row", &part));
    OK(nrt_tensor_copy(y, 0, part, sizeof(float), sizeof(float)));
    OK(nrt_tensor_memset(part, 2 * sizeof(float), 0, sizeof(float)));
    OK(nrt_tensor_read(part, row, 0, sizeof row));
    SHOW("row", 10000 * row[0] + 100 * row[1] + row[2]);
    SHOW("read past the end", nrt_tensor_read(part, row, 1, sizeof row));
    SHOW("write of size -1", nrt_tensor_write(part, row, 0, (size_t)-1));
    indices[0] = 5;
    SHOW("index out of range", nrt_execute(model, inputs, outputs));

    NRT_STATUS status = NRT_SUCCESS;
    for (int i = 0; i < 8 && status == NRT_SUCCESS; i++)
        status = nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, 0, 3ul << 30, "large", &large[i]);
    SHOW("out of memory", status);
    nrt_tensor_free(&large[0]);
    SHOW("room again", nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, 0, 3ul << 30, "large", &large[0]));

    nrt_tensor_free(&x);
    SHOW("freed", x == NULL);
    SHOW("stale tensor", nrt_tensor_read(found, row, 0, 1));
    SHOW("size of a stale tensor", nrt_tensor_get_size(found));
    SHOW("NULL model", nrt_execute(NULL, inputs, outputs));
    OK(nrt_unload(model));
    SHOW("stale model", nrt_execute(model, inputs, outputs));
    SHOW("Ctrl-C still ends it", signal(SIGINT, SIG_DFL) == SIG_DFL);
    nrt_close();
    SHOW("after close", nrt_load(neff, size, -1, -1, &model));
    return 0;
}
