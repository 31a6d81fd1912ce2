"""hvdtrain.train on the executors of a local Spark. Needs Java, pyspark, pyarrow and pandas.

python examples/spark.py config.yaml [EXECUTORS]

On a cluster, submit this with spark-submit, leave out `master` and `nics`, and keep the data, the output and
data.cache on a file system that all executors share. Under horovodrun there are ranks already, and it uses those.
"""

import os
import sys
from pathlib import Path

import hvdtrain


def train(config, folder):
    os.chdir(folder)  # relative paths in the config start where the driver was started
    return hvdtrain.train(config)


def train_on_spark(config, executors):
    import horovod.spark
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder.master(f"local[{executors}]").config("spark.ui.enabled", "false")
    with builder.config("spark.driver.host", "127.0.0.1").getOrCreate():
        outcomes = horovod.spark.run(train, args=(config, Path.cwd()), num_proc=executors, use_gloo=True, nics={"lo"})
    return outcomes[0]


if __name__ == "__main__":
    if "HOROVOD_RANK" in os.environ:
        hvdtrain.train(sys.argv[1])
    else:
        executors = int(sys.argv[2]) if sys.argv[2:] else 2
        print(train_on_spark(sys.argv[1], executors))
