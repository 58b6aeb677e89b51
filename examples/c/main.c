/* Runs scorer.mlir from C:
 *
 *   devir export-c examples/c/scorer.mlir -o build/c
 *   cc examples/c/main.c build/c/scorer.o -I build/c -lm -lpthread -o build/c/main
 *   build/c/main build/c/scorer.weights
 */
#include "scorer.h"

int main(int argc, char **argv) {
  float data[2][3] = {{1, 2, 3}, {-1, 0, 0.5f}};
  int64_t sizes[] = {2, 3}, strides[] = {3, 1};
  DevirTensor features = {
      .storage = data, .storage_size = sizeof data, .dim = 2, .sizes = sizes, .strides = strides, .dtype = DEVIR_FLOAT32,
  };

  scorer_model *model;
  DevirTensor scores;
  DevirError error;
  if (scorer_open(argc > 1 ? argv[1] : "scorer.weights", /*threads=*/2, &model, &error) ||
      scorer_run(model, &features, &scores, &error)) {
    fprintf(stderr, "%s\n", error.message);
    scorer_close(model);
    return 1;
  }

  void *values;
  int64_t *shape;
  aoti_torch_get_data_ptr(&scores, &values);
  aoti_torch_get_sizes(&scores, &shape);
  for (int64_t i = 0; i < shape[0] * shape[1]; ++i)
    printf("%f%c", ((float *)values)[i], (i + 1) % shape[1] ? ' ' : '\n');

  devir_release(&scores);
  scorer_close(model);
  return 0;
}
