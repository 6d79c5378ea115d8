from ..model_settings import find_class as find_class  # SHIM
