#pragma once
#include "localneuron/calls.h"

#define NEURON_LIBRARY(name, m)                                                                   \
    static void localneuron_define_##name(::localneuron::Library&);                               \
    static ::localneuron::Library localneuron_library_##name(#name, localneuron_define_##name);   \
    static void localneuron_define_##name(::localneuron::Library& m)
