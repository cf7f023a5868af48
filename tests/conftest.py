import os

import jax

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # libtpu, if it is installed, must ask no metadata server
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
