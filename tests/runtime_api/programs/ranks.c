/* Usage: ranks NEFF SIZE RANK... Each rank is a thread, which gives the model 4 floats and prints its result. */
#include "common.h"

static void *neff;
static size_t neff_size;
static char **arguments;

static void *work(void *index) {
    int core = (int)(size_t)index, rank = atoi(arguments[3 + core]);
    nrt_model_t *model;
    size_t size;
    OK(nrt_load_collectives(neff, neff_size, core, 1, rank, atoi(arguments[2]), &model));
    for (int step = 0; step < 2; step++) {
        float input[4] = {rank + 1.0f, 10.0f * rank, (float)step, -2.0f};
        float *output = (float *)execute(model, core, input, &size);
        flockfile(stdout);
        printf("%d %d", rank, step);
        for (size_t i = 0; i < size / sizeof(float); i++) printf(" %g", output[i]);
        printf("\n");
        funlockfile(stdout);
    }
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[8];
    neff = slurp((arguments = argv)[1], &neff_size);
    OK(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, "", ""));
    for (size_t i = 0; i < (size_t)argc - 3; i++) pthread_create(&threads[i], NULL, work, (void *)i);
    for (int i = 0; i < argc - 3; i++) pthread_join(threads[i], NULL);
    return 0;
}
