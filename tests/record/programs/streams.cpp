// C++'s streams, of which the standard ones go through stdio and the others do not.
#include <fstream>
#include <iostream>

int main() {
    std::ofstream file("written");
    for (int each = 0; each < 5000; each++) file << each << '\n', std::cout << each << '\n';
}
