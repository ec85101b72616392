// Quasi-Recurrent Neural Networks for LibTorch.
#pragma once

#include <torchqrnn/build_info.h>
#include <torchqrnn/forget_mult.h>
#include <torchqrnn/nn/checkpoint.h>
#include <torchqrnn/nn/decoder.h>
#include <torchqrnn/parallel/data_parallel.h>
#include <torchqrnn/parallel/model_parallel.h>
