#include "trainer/trainer_main.h"

int main(int argc, char** argv) { return tessera::TrainerMain(argc, argv); }
