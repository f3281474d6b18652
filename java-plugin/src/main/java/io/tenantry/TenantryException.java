package io.tenantry;

/** A refusal or failure. Its message names the cause and the remedy, and never holds a secret. */
public final class TenantryException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  private final String kind;

  TenantryException(String kind, String message) {
    super(message);
    this.kind = kind;
  }

  /** What went wrong, such as {@code revoked}. The names are the same in every language. */
  public String kind() {
    return kind;
  }
}
