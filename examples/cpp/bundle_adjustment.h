// The model of a bundle adjustment, and scenes for it.
#pragma once
#include <caspar/caspar.h>

#include <array>
#include <fstream>
#include <random>

struct Scene {
  // A rotation vector, a translation, the focal length and two radial terms.
  std::vector<std::array<double, 9>> cameras;
  std::vector<std::array<double, 3>> points;
  // For each observation.
  std::vector<int> camera_index, point_index;
  std::vector<std::array<double, 2>> pixels;
};

inline caspar::Expr Reprojection(caspar::Expr camera, caspar::Expr point, caspar::Expr pixel) {
  const caspar::Expr local = caspar::SO3::exp(camera.head(3)) * point + camera.segment(3, 3);
  const caspar::Expr p = -local.head(2) / local[2], n = dot(p, p);
  return camera[6] * (1 + n * (camera[7] + n * camera[8])) * p - pixel;
}

struct Adjustment {
  caspar::ArrayVariable cameras, points;
  caspar::Problem problem;

  explicit Adjustment(const Scene &scene) : cameras("cameras", scene.cameras), points("points", scene.points) {
    const caspar::Expr errors = caspar::vmap(Reprojection)(cameras[scene.camera_index], points[scene.point_index], scene.pixels);
    problem.SetObjective(least_squares(errors, caspar::Huber(1.0)));
  }
};

inline Scene ReadScene(const char *path) {
  std::ifstream file(path);
  std::size_t cameras = 0, points = 0, observations = 0;
  file >> cameras >> points >> observations;
  Scene scene;
  while (file && observations--) {
    auto &pixel = scene.pixels.emplace_back();
    file >> scene.camera_index.emplace_back() >> scene.point_index.emplace_back() >> pixel[0] >> pixel[1];
  }
  while (file && cameras--)
    for (double &x : scene.cameras.emplace_back()) file >> x;
  while (file && points--)
    for (double &x : scene.points.emplace_back()) file >> x;
  if (!file) throw std::runtime_error(std::string(path) + " is missing, cut short, or not in the BAL format");
  return scene;
}

// Cameras in a row that all see every point, with half a pixel of noise and a rough start.
inline Scene MakeScene(unsigned seed = 0, int cameras = 8, int points = 200) {
  std::mt19937 random(seed);
  const auto spread = [&](double width) { return width * (random() / 4294967296.0 - 0.5); };
  Scene scene;
  for (int c = 0; c < cameras; ++c) scene.cameras.push_back({0, 0, 0, 0.5 * c, c % 2 * 0.5, c % 3 * 0.5, 800, 0, 0});
  for (int k = 0; k < points; ++k) {
    const double x = spread(8), y = spread(8), z = spread(6) - 10;
    for (int c = 0; c < cameras; ++c) {
      const auto &camera = scene.cameras[c];
      const double scale = -camera[6] / (z + camera[5]);
      scene.camera_index.push_back(c), scene.point_index.push_back(k);
      scene.pixels.push_back({scale * (x + camera[3]) + spread(1.7), scale * (y + camera[4]) + spread(1.7)});
    }
    scene.points.push_back({x + spread(0.2), y + spread(0.2), z + spread(0.2)});
  }
  return scene;
}
