// Quasi-Recurrent Neural Networks for LibTorch.
#pragma once

#include <torchqrnn/build_info.h>
#include <torchqrnn/forget_mult.h>
#include <torchqrnn/nn/checkpoint.h>
#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/nn/drop_in_lstm.h>
#include <torchqrnn/nn/forget_mult.h>
#include <torchqrnn/nn/qrnn.h>
#include <torchqrnn/nn/qrnn_layer.h>
#include <torchqrnn/nn/quasi.h>
#include <torchqrnn/parallel/data_parallel.h>
#include <torchqrnn/parallel/distributed.h>
#include <torchqrnn/parallel/pipeline.h>
#include <torchqrnn/parallel/sequence_parallel.h>
