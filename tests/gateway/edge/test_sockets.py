import pytest

from tokenway.gateway.edge.process.sockets import bind, listen
from tokenway.gateway.errors import ConfigError


def test_the_slower_of_two_gateways_that_took_one_port_is_told_so():
    with bind("127.0.0.1", 0) as first, bind(*first.getsockname()) as second:
        listen(first, "--port")
        with pytest.raises(ConfigError, match="is in use"):
            listen(second, "--port")
