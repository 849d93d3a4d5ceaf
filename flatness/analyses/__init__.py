"""The paper's other views of a minimum: its Hessian, and its landscapes."""
