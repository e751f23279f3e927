// For argv's rows, tokens and threads, prints each share's work, in strips times tokens.
#include "shares.h"

#include <cstdio>
#include <cstdlib>

int main(int, char** arguments) {
  nano::Matrix matrix = {};
  matrix.panels = atoi(arguments[1]) / nano::kPanelRows;
  const nano::Shares shares(matrix, atoi(arguments[2]), atoi(arguments[3]));
  for (int64_t share = 0; share < shares.count(); share++) {
    int64_t work = 0;
    shares.run(share, [&](nano::Range tokens, nano::Range strips) {
      work += (tokens.end - tokens.begin) * (strips.end - strips.begin);
    });
    printf("%ld\n", work);
  }
}
