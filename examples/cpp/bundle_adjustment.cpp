// Bundle adjustment of a file in the BAL format, or of a scene that it makes up.
//     bundle_adjustment [FILE]
#include <caspar/caspar.h>

#include <iostream>

#include "bundle_adjustment.h"

int main(int count, char **arguments) try {
  const Scene scene = count > 1 ? ReadScene(arguments[1]) : MakeScene();
  const Adjustment model(scene);
  const caspar::Result result = caspar::Optimize(model.problem);
  std::cout << result.message << "\nThe cost fell from " << result.initial_cost << " to " << result.cost << " in " << result.iterations
            << " iterations, on " << result.target << "\n";

  Scene adjusted = scene;
  result.GetVariableValue(model.cameras).CopyTo(adjusted.cameras);
  result.GetVariableValue(model.points).CopyTo(adjusted.points);
  std::cout << "The first focal length is " << adjusted.cameras[0][6] << "\n";
  return !result.success;
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 2;
}
