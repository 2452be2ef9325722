/* An external delegate that takes float SOFTMAX ops. Options: `beta` scales the logits, which shows that it really
 * ran; `fault=crash` aborts. The wheels ship no headers, so this declares the leading fields of
 * the few structures that it uses. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, FLOAT32 = 1, SOFTMAX = 25 };

typedef struct Context Context;
typedef struct Delegate Delegate;
typedef struct { int size, data[]; } Ints;
typedef struct { int type; float *data; Ints *dims; void *rest[11]; } Tensor;
typedef struct { Ints *inputs, *outputs; void *intermediates, *temporaries, *state; } Node;
typedef struct { Delegate *delegate; Ints *nodes; } Partition;

typedef struct {
  void *(*init)(Context *, const Partition *, size_t);
  void (*free)(Context *, void *);
  int (*prepare)(Context *, Node *);
  int (*invoke)(Context *, Node *);
  void *profiling_string;
  int32_t builtin_code;
  const char *custom_name;
  int version;
  void *rest[4];
} Registration;

struct Context {
  size_t tensor_count;
  int (*get_plan)(Context *, Ints **);
  Tensor *tensors;
  void *impl;
  int (*resize)(Context *, Tensor *, Ints *);
  void *report_error, *add_tensors;
  int (*get_node)(Context *, int, Node **, Registration **);
  int (*replace_nodes)(Context *, Registration, const Ints *, Delegate *);
};

struct Delegate {
  void *data;
  int (*prepare)(Context *, Delegate *);
  void *rest[6];
  float beta;
  char fault[8];
};

static Ints *new_ints(int size) {
  Ints *ints = calloc(size + 1, sizeof(int));
  ints->size = size;
  return ints;
}

static void *start_kernel(Context *context, const Partition *partition, size_t length) { return partition->delegate; }

static int size_output(Context *context, Node *node) {
  Ints *from = context->tensors[node->inputs->data[0]].dims, *dims = new_ints(from->size);
  memcpy(dims->data, from->data, from->size * sizeof(int));
  return context->resize(context, &context->tensors[node->outputs->data[0]], dims);
}

static int softmax(Context *context, Node *node) {
  const Delegate *delegate = node->state;
  if (*delegate->fault) fputs("npu: the firmware is unwell\n", stderr);
  if (!strcmp(delegate->fault, "crash")) abort();

  Tensor *in = &context->tensors[node->inputs->data[0]], *out = &context->tensors[node->outputs->data[0]];
  int width = in->dims->data[1];
  for (int row = 0; row < in->dims->data[0]; row++) {
    float *x = in->data + row * width, *y = out->data + row * width, highest = x[0], sum = 0;
    for (int i = 0; i < width; i++) highest = fmaxf(highest, x[i]);
    for (int i = 0; i < width; i++) sum += y[i] = expf(delegate->beta * (x[i] - highest));
    for (int i = 0; i < width; i++) y[i] /= sum;
  }
  return OK;
}

static int take_nodes(Context *context, Delegate *delegate) {
  Ints *plan;
  context->get_plan(context, &plan);
  Ints *taken = new_ints(plan->size);
  taken->size = 0;
  for (int i = 0; i < plan->size; i++) {
    Node *node;
    Registration *op;
    context->get_node(context, plan->data[i], &node, &op);
    if (op->builtin_code == SOFTMAX && context->tensors[node->inputs->data[0]].type == FLOAT32)
      taken->data[taken->size++] = plan->data[i];
  }
  Registration kernel = {.init = start_kernel, .prepare = size_output, .invoke = softmax, .custom_name = "Softmax"};
  int status = context->replace_nodes(context, kernel, taken, delegate);
  free(taken);
  return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
  Delegate settings = {.prepare = take_nodes, .beta = 1};
  for (size_t i = 0; i < count; i++) {
    if (!strcmp(keys[i], "beta")) {
      settings.beta = atof(values[i]);
    } else if (!strcmp(keys[i], "fault")) {
      snprintf(settings.fault, sizeof settings.fault, "%s", values[i]);
    } else {
      report("no such option");
      return NULL;
    }
  }
  return memcpy(malloc(sizeof settings), &settings, sizeof settings);
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
