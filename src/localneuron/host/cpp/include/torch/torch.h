// The part of ATen that GpSimd has. Anything else fails to compile, as it does for the device.
#pragma once
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "localneuron/accessors.h"
#include "localneuron/functions.h"
#include "neuron/neuron-utils.hpp"

namespace at = torch;
namespace c10 = torch;
