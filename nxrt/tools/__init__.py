"""Tools for people: measuring and inspecting. Nothing on the path of a run imports them."""
