"""The paper's dial (UpSafe°C, arXiv 2510.02194): τ biases the routers towards the safety experts."""
