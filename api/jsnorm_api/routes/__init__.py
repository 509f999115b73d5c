"""Routes parse a request and call `jsnorm.services`. Function names are OpenAPI operation ids."""
