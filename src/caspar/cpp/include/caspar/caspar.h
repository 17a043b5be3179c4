// Caspar: nonlinear optimization, modelled in C++17. The manual is docs/cpp.md.
#pragma once
#include "dot.h"
#include "functions.h"
#include "groups.h"
#include "losses.h"
#include "solver.h"
