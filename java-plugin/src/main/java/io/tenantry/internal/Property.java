package io.tenantry.internal;

/** A message property that the core has worded. */
public final class Property {
  public final String name;

  public final String value;

  Property(String name, String value) {
    this.name = name;
    this.value = value;
  }
}
