from .config import TrainConfig as TrainConfig
from .detection import train_detector as train_detector
from .listener import Listener as Listener
from .run import train as train
