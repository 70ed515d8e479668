// A lookup copies the whole table that it reads. The twin reads it in place.
#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "twin.h"

using Tariffs = std::map<std::string, double>;
constexpr int STEPS = 200;
static bool fixed;

[[gnu::noinline]] double tariff_for(const Tariffs &tariffs, const std::string &route) {
  if (fixed) return tariffs.at(route);
  Tariffs snapshot = tariffs;  // fault
  return snapshot[route];
}  // fault

[[gnu::noinline]] double median_distance(std::mt19937 &chance) {
  std::vector<unsigned> distances(60000);
  std::generate(distances.begin(), distances.end(), std::ref(chance));
  std::sort(distances.begin(), distances.end());
  return distances[distances.size() / 2];
}

static std::string route_name(int route) { return "a route with the number " + std::to_string(route); }

int main(int argc, char **argv) {
  fixed = is_fixed(argc, argv);
  Tariffs tariffs;
  for (int route = 0; route < 3000; route++) tariffs[route_name(route)] = route;
  std::mt19937 chance;
  double total = 0, started_ns = now_ns();
  for (int step = 0; step < STEPS; step++) {
    total += median_distance(chance);
    for (int route = 0; route < 16; route++) total += tariff_for(tariffs, route_name(route));
  }
  report(started_ns, STEPS);
  return total == 0;
}
