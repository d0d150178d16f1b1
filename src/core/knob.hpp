#pragma once
#include <cstdlib>
inline int knob(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : usual;
}
