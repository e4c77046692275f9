/* Usage: threads NEFF. Each thread reads the floats of in<N>.bin, executes often, and writes out<N>.bin. */
#include "common.h"

enum { THREADS = 4, RUNS = 25 };
static nrt_model_t *model;

static void *work(void *number) {
    char path[32];
    size_t size;
    snprintf(path, sizeof path, "in%d.bin", (int)(size_t)number);
    void *input = slurp(path, &size);
    snprintf(path, sizeof path, "out%d.bin", (int)(size_t)number);
    FILE *out = fopen(path, "wb");
    for (int run = 0; run < RUNS; run++) {
        void *output = execute(model, 0, input, &size);
        fwrite(output, 1, size, out);
        free(output);
    }
    fclose(out);
    return NULL;
}

int main(int argc, char **argv) {
    size_t size;
    uint32_t total, visible, replicas;
    pthread_t threads[THREADS];
    void *neff = slurp(argv[argc - 1], &size);
    OK(nrt_get_total_nc_count(&total));
    setenv("NEURON_RT_NUM_CORES", "2", 1); /* After the first call, which has started Python. */
    OK(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, "", ""));
    OK(nrt_get_visible_nc_count(&visible));
    OK(nrt_load(neff, size, 0, 2, &model));
    memset(neff, 0, size); /* The runtime has its own copy. */
    OK(nrt_get_model_instance_count(model, &replicas));
    for (size_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void *)i);
    for (size_t i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    printf("%u cores, %u visible, %u replicas\n", total, visible, replicas);
    OK(nrt_unload(model));
    nrt_close();
    return 0;
}
