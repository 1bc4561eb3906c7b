"""One module for each RPC. All but `stream` run on the threads of a `BatchQueue`."""
