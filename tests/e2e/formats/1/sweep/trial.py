import sys

import dtrain

dtrain.log(loss=float(sys.argv[1]))
