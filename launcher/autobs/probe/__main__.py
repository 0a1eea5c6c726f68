import sys

from autobs.probe import keeper

keeper.main(int(sys.argv[1]), sys.argv[2])
