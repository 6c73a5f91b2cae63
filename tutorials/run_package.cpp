// Runs a package on a tensor of ones, with no Python. Usage: run_package model.pt2 1 3 224 224
#include <ATen/ops/ones.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int count, char** arguments) {
  if (count < 3) {
    std::cerr << "Usage: run_package PACKAGE SIZE...\n";
    return 2;
  }
  std::vector<int64_t> shape;
  for (int i = 2; i < count; ++i) shape.push_back(std::stoll(arguments[i]));
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const at::Tensor output = model.run({at::ones(shape)})[0].contiguous();
  for (int64_t i = 0; i < output.numel(); ++i) std::cout << output.const_data_ptr<float>()[i] << '\n';
}
