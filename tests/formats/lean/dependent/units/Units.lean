module

public def dozen (n : Nat) : Nat := 12 * n
public theorem dozen_eq (n : Nat) : dozen n = 12 * n := by rw [dozen]
